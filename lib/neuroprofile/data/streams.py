"""Reading a file's bytes or text, gzipped or not, within limits on its size."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# The limits turn a wrong or damaged file into an error before it fills the memory. They are generous round numbers.
MAX_FILE_BYTES = 256 * 2**30
# For content that must be unpacked or converted, and so cannot stay where it is.
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_LINE_BYTES = 64 * 2**20
# So much of a file is read to recognise its format, and the layout of a table.
PREVIEW_BYTES = 2**16

_GZIP_SIGNATURE = b"\x1f\x8b"
_WEB_PAGE_STARTS = (b"<!doctype", b"<html", b"<?xml")


def check_unpacked_size(origin: object, size: float) -> None:
    """Refuse content of more than `MAX_UNPACKED_BYTES`. The message calls it `origin`."""
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"The content of {origin} is over the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Use a sample of "
            "it, or an uncompressed .npy file of uint8 or float32, which is read from disk as needed."
        )


@contextmanager
def unzipped(path: Path) -> Iterator[Any]:
    """Open a file as a stream of bytes, unpacking it if it is gzipped.

    The content decides and not the suffix, because browsers may unpack a download and keep its name.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Use a sample of it.")
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_SIGNATURE) else file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error


def first_bytes(path: Path) -> bytes:
    """The start of the unzipped file. A failed download, which is empty or a web page, is refused."""
    with unzipped(path) as stream:
        start = stream.read(PREVIEW_BYTES)
    if not start:
        raise ValueError(f"{path} is empty. Download it again.")
    if start.lstrip(b"\xef\xbb\xbf \r\n").lower().startswith(_WEB_PAGE_STARTS):
        raise ValueError(f"{path} is a web page, not data. Download it again.")
    return start


def first_text(path: Path) -> str:
    """The start of the unzipped file as text. Bytes that cannot be decoded become U+FFFD."""
    start = first_bytes(path)
    return start.decode(json.detect_encoding(start), "replace")


def read_start(path: Path, n_bytes: int) -> str:
    """The whole lines within the first `n_bytes` of the unzipped file. What cannot be decoded becomes U+FFFD."""
    with unzipped(path) as stream:
        start = stream.read(n_bytes)
    text = start.decode(json.detect_encoding(start), "replace")
    return text if len(start) < n_bytes else text[: max(text.rfind("\n"), text.rfind("\r")) + 1]


def read_text(path: Path, *, unicode_only: bool = False) -> str:
    """The whole text of a file, gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252.

    Almost any bytes pass for Windows-1252, so that other scripts come out garbled. `unicode_only` rules it out.
    """
    check_unpacked_size(path, _estimated_size(path))
    content = bytearray()
    with unzipped(path) as stream:
        while block := stream.read(MAX_LINE_BYTES):
            if len(block) == MAX_LINE_BYTES and b"\n" not in block and b"\r" not in block:
                raise ValueError(
                    f"{path} has a line over the limit of {MAX_LINE_BYTES >> 20} MiB. "
                    "Use .npy for numbers, and JSON Lines or Parquet for texts."
                )
            content += block
            check_unpacked_size(path, len(content))
    # `detect_encoding` tells the Unicode encodings apart. Excel on Windows writes the other one.
    encodings: list[str] = [json.detect_encoding(content)]
    if not unicode_only:
        encodings.append("cp1252")
    for encoding in encodings:
        with suppress(UnicodeDecodeError):
            text = content.decode(encoding)
            if "\0" not in text:
                return text.rstrip("\x1a")  # DOS's mark for the end of a file
    raise ValueError(f"{path} is damaged, or in an unknown encoding. Save it again as UTF-8.")


def _estimated_size(path: Path) -> float:
    """The unzipped size, from how well the file's start is compressed. gzip records it only modulo 4 GiB."""
    with path.open("rb") as file:
        start = file.read(PREVIEW_BYTES)
    ratio = 1.0
    if start.startswith(_GZIP_SIGNATURE):
        with suppress(zlib.error):  # `unzipped` reports the damage
            ratio = len(zlib.decompressobj(wbits=31).decompress(start)) / len(start)
    return ratio * path.stat().st_size
