"""How large an input may be. The limits lie well above real use, and docs/image-files.md states them."""

from pathlib import Path

MAX_FILE_BYTES = 256 * 2**30
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_IMAGE_PIXELS = 2**27
MAX_LINE_BYTES = 64 * 2**20
MAX_CLASSES = 1_000_000


def check_file_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is {size / 2**30:,.0f} GiB, over the limit of {MAX_FILE_BYTES >> 30} GiB for a file. "
            "Use a sample of the images."
        )


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Use fewer or smaller "
            "images, or a plain .npy file of uint8 or float32, which stays on disk."
        )


def check_image_size(path: Path, height: int, width: int) -> None:
    if height * width > MAX_IMAGE_PIXELS:
        raise too_many_pixels(path)


def too_many_pixels(path: Path) -> ValueError:
    return ValueError(f"{path}: an image is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
