"""Fashion-MNIST, from the first place that has it."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import platformdirs

from neuroprofile.data.arrays import byte_header, read_idx
from neuroprofile.data.dataset import ImageSet
from neuroprofile.files import PathLike, written_whole

FASHION_CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
FOLDER_VARIABLE = "NEUROPROFILE_DATA"


def load_fashion_mnist(folder: PathLike | None = None) -> tuple[ImageSet, ImageSet]:
    """The training and test sets: from `folder`, our cache, Debian's package or the official download."""
    train_images, train_labels, test_images, test_labels = find_or_fetch(folder, [download_official])
    return (
        ImageSet(train_images[..., None], train_labels.astype(np.int64), list(FASHION_CLASSES)),
        ImageSet(test_images[..., None], test_labels.astype(np.int64), list(FASHION_CLASSES)),
    )


def is_fashion_mnist(train: ImageSet, test: ImageSet) -> bool:
    """Whether these are Fashion-MNIST's pixels and labels in its order, whatever format they came in."""
    if train.images.shape != (60_000, 28, 28, 1) or test.images.shape != (10_000, 28, 28, 1):
        return False
    arrays = [np.asarray(train.images)[..., 0], train.labels, np.asarray(test.images)[..., 0], test.labels]
    return all(
        values is not None and matches(name, values) for name, values in zip(CHECKSUMS, arrays, strict=True)
    )


def cache_folder() -> Path:
    library = Path(__file__).resolve().parents[2]
    if library.name == "lib" and (library.parent / "pyproject.toml").is_file():
        return library.parent / "data" / "raw"
    return platformdirs.user_cache_path("neuroprofile") / "fashion-mnist"


def named_folder() -> Path | None:
    """A relative one counts from here, or else from the shell that started JupyterLab, whose kernels run elsewhere."""
    if not (named := os.environ.get(FOLDER_VARIABLE)):
        return None
    here = Path(named).expanduser().absolute()
    return there if not here.exists() and (there := Path(os.environ.get("PWD", ""), named)).exists() else here


def find_or_fetch(folder: PathLike | None, downloads: Sequence[Callable[[Path], None]]) -> list[np.ndarray]:
    """The four arrays. If no folder on this machine has them, each download is tried in turn."""
    if named := folder or named_folder():
        return _read_named(Path(named).expanduser())
    cache, failures = cache_folder(), []
    for place in (cache, DEBIAN_FOLDER):
        try:
            return read_folder(place)
        except (ValueError, OSError) as error:
            failures.append(error)
    for download in downloads:
        try:
            download(cache)
            return read_folder(cache)
        except (ValueError, OSError) as error:
            failures.append(error)
    raise ValueError(
        "Fashion-MNIST was not found:\n"
        + "".join(f"  {failure}\n" for failure in failures)
        + f"Set {FOLDER_VARIABLE} to a folder with its four files, copy them into {cache}, install Debian's "
        f"package {DEBIAN_PACKAGE}, or try again with a network connection."
    )


def _read_named(folder: Path) -> list[np.ndarray]:
    try:
        return read_folder(folder)
    except (ValueError, OSError) as error:
        raise ValueError(
            f"Fashion-MNIST cannot be read from the folder named for it: {error} Put its four files there, "
            f"or name no folder (and unset {FOLDER_VARIABLE}) to have them found or downloaded."
        ) from error


# Of the unzipped bytes, because Debian recompressed the files.
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def matches(name: str, values: np.ndarray) -> bool:
    """Whether these values, written as IDX, would be the official file of this name."""
    as_bytes = np.ascontiguousarray(values, dtype=np.uint8)
    checksum = hashlib.sha256(byte_header(values.shape))
    checksum.update(as_bytes.data)
    return checksum.hexdigest() == CHECKSUMS[name] and np.array_equal(as_bytes, values)


def read_folder(folder: Path) -> list[np.ndarray]:
    """The four arrays, in the order of CHECKSUMS."""
    paths = {name: _find(folder, name) for name in CHECKSUMS}
    return [_read_checked(path, name) for name, path in paths.items()]


def copy_checked(source: Path, cache: Path) -> None:
    """Copy the four gzipped files into the cache, or none if any is wrong."""
    read_folder(source)
    for name in CHECKSUMS:
        with written_whole(cache / f"{name}.gz") as scratch:
            shutil.copyfile(source / f"{name}.gz", scratch)


def _find(folder: Path, name: str) -> Path:
    for spelling in (name, name.replace("-idx", ".idx")):
        for path in (folder / f"{spelling}.gz", folder / spelling):
            if path.is_file():
                return path
    raise ValueError(f"{folder} lacks {name}.gz." if folder.is_dir() else f"{folder} is not a folder.")


def _read_checked(path: Path, name: str) -> np.ndarray:
    values = read_idx(path)
    if values.dtype != np.uint8 or not matches(name, values):
        raise ValueError(f"{path} has the wrong checksum: it is damaged, or belongs to another data set.")
    return values


OFFICIAL_ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
DEBIAN_PACKAGE = "dataset-fashion-mnist"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

_SILENCE_SECONDS = 30
_APT_SECONDS = 600


def download_official(cache: Path) -> None:
    import pooch  # here, since it is seldom needed

    with tempfile.TemporaryDirectory() as scratch:
        for name in CHECKSUMS:
            # No hash for pooch, since ours are of the unzipped bytes.
            pooch.HTTPDownloader(timeout=_SILENCE_SECONDS)(
                f"{OFFICIAL_ADDRESS}/{name}.gz", f"{scratch}/{name}.gz", None
            )
        copy_checked(Path(scratch), cache)


def download_debian_package(cache: Path) -> None:
    """Unpack the package without installing it. apt's state is private, so this needs no root."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "lists/partial").mkdir(parents=True)
        (scratch / "cache/archives/partial").mkdir(parents=True)
        apt = ["apt-get", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}/cache"]
        # Not checked: one broken source fails the update, though another may well offer the package.
        _run([*apt, "update"], scratch, check=False)
        _run([*apt, "download", DEBIAN_PACKAGE], scratch)
        _run(["dpkg-deb", "-x", *map(str, scratch.glob("*.deb")), "unpacked"], scratch)
        copy_checked(scratch / "unpacked" / DEBIAN_FOLDER.relative_to("/"), cache)


def _run(command: list[str], folder: Path, *, check: bool = True) -> None:
    try:
        subprocess.run(
            command, cwd=folder, check=check, capture_output=True, errors="replace", timeout=_APT_SECONDS
        )
    except subprocess.CalledProcessError as error:
        reason = error.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"{command[0]} failed ({reason}).") from error
    except subprocess.TimeoutExpired as error:
        raise ValueError(f"{command[0]} did not finish in {_APT_SECONDS} s.") from error


def load_digits() -> tuple[ImageSet, ImageSet]:
    """Training and test sets of 8 x 8 images with values 0 to 16: always the same stratified 60/40 split."""
    # Imported here because scikit-learn takes seconds to load.
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    images, labels = digits.images.astype(np.uint8)[..., None], digits.target.astype(np.int64)
    train, test = (
        ImageSet(images[rows], labels[rows], [str(digit) for digit in range(10)])
        for rows in model_selection.train_test_split(
            np.arange(len(labels)), test_size=0.4, stratify=labels, random_state=0
        )
    )
    return train, test
