"""The built-in data sets: Fashion-MNIST, from the first place that has it, and scikit-learn's digits."""

import hashlib
import os
import shutil
import string
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

from neuroprofile.data.array_files import read_idx
from neuroprofile.data.input_set import InputSet
from neuroprofile.storage.files import PathLike, written_whole

# The environment variable in which a user names a folder with Fashion-MNIST's files.
FOLDER_VARIABLE = "NEUROPROFILE_DATA"
# As given in Fashion-MNIST's README. It is plain HTTP, so every download is checked against `CHECKSUMS`.
OFFICIAL_ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
DEBIAN_PACKAGE = "dataset-fashion-mnist"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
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
# The SHA-256 of each file's unzipped bytes, because Debian recompressed the files.
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}

# Downloads the four files into an empty scratch folder, and returns the folder in which they lie.
Download = Callable[[Path], Path]


def load_fashion_mnist(folder: PathLike | None = None) -> tuple[InputSet, InputSet]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): 60,000 training and 10,000 test images of 28 x 28 x 1.

    They come from `folder`, or else from the cache, Debian's package or the official download.
    """
    train_images, train_labels, test_images, test_labels = find_or_fetch(folder, [download_official])
    train = _grey_set(train_images, train_labels, FASHION_CLASSES)
    test = _grey_set(test_images, test_labels, FASHION_CLASSES)
    return train, test


def load_digits() -> tuple[InputSet, InputSet]:
    """Training and test sets of 8 x 8 images with values 0 to 16: always the same stratified 60/40 split."""
    from sklearn import datasets  # here, since it takes seconds to load
    from sklearn.model_selection import train_test_split

    digits = datasets.load_digits()
    train_images, test_images, train_labels, test_labels = train_test_split(
        digits.images, digits.target, test_size=0.4, stratify=digits.target, random_state=0
    )
    train = _grey_set(train_images, train_labels, string.digits)
    test = _grey_set(test_images, test_labels, string.digits)
    return train, test


def is_fashion_mnist(train: InputSet, test: InputSet) -> bool:
    """Whether these are Fashion-MNIST's pixels and labels in its order, whatever format they came in."""
    if train.images.shape != (60_000, 28, 28, 1) or test.images.shape != (10_000, 28, 28, 1):
        return False
    arrays = [np.asarray(train.images)[..., 0], train.labels, np.asarray(test.images)[..., 0], test.labels]
    return all(map(_is_official, CHECKSUMS, arrays))


def cache_folder() -> Path:
    """Where a download is kept: data/raw in a checkout, and otherwise the user's cache folder."""
    library = Path(__file__).resolve().parents[2]
    if library.name == "lib" and (library.parent / "pyproject.toml").is_file():
        return library.parent / "data" / "raw"
    return platformdirs.user_cache_path("neuroprofile") / "fashion-mnist"


def named_folder() -> Path | None:
    """The folder in NEUROPROFILE_DATA, if that is set.

    A relative path counts from the working folder, or else from that of the shell, which JupyterLab has left.
    """
    named = os.environ.get(FOLDER_VARIABLE)
    if not named:
        return None
    from_here = Path(named).expanduser().absolute()
    from_shell = Path(os.environ.get("PWD", ""), named)
    return from_shell if from_shell.exists() and not from_here.exists() else from_here


def fill_cache() -> None:
    """Download Fashion-MNIST, unless this machine already has it."""
    find_or_fetch(None, [download_debian_package, download_official])


def find_or_fetch(folder: PathLike | None, downloads: Sequence[Download]) -> list[np.ndarray]:
    """Fashion-MNIST's four arrays, in the order of `CHECKSUMS`.

    If `folder` or NEUROPROFILE_DATA names a folder, only that is tried. Otherwise the cache is tried, then Debian's
    folder, and then each of `downloads`.
    """
    folder = folder or named_folder()
    cache = cache_folder()
    sources: list[Path | Download]
    if folder:
        sources = [Path(folder).expanduser()]
        remedy = "or name no folder to have them found or downloaded"
    else:
        sources = [cache, DEBIAN_FOLDER, *downloads]
        remedy = (
            f"copy them into {cache}, install Debian's package {DEBIAN_PACKAGE}, or connect to the network"
        )
    failures = ""
    for source in sources:
        try:
            return _read_folder(source) if isinstance(source, Path) else _fetch(source, cache)
        except (ValueError, OSError, ImportError, subprocess.SubprocessError) as error:
            failures += f"  {error}\n"
    raise ValueError(
        f"Fashion-MNIST was not found:\n{failures}Set {FOLDER_VARIABLE} to a folder with its four files, {remedy}."
    )


def download_official(scratch: Path) -> Path:
    """A `Download` from Fashion-MNIST's own address."""
    import pooch  # here, since only the study extra has it

    for name in CHECKSUMS:
        pooch.HTTPDownloader(timeout=30)(f"{OFFICIAL_ADDRESS}/{name}.gz", f"{scratch}/{name}.gz", None)
    return scratch


def download_debian_package(scratch: Path) -> Path:
    """A `Download` of Debian's package, which is only unpacked. apt's state is private, so this needs no root."""
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "cache/archives/partial").mkdir(parents=True)
    run = partial(subprocess.run, cwd=scratch, capture_output=True, timeout=600)
    apt = ["apt-get", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}/cache"]
    run([*apt, "update"], check=False)  # one broken source fails it, though another may offer the package
    run([*apt, "download", DEBIAN_PACKAGE], check=True)
    run(["dpkg-deb", "-x", *map(str, scratch.glob("*.deb")), "unpacked"], check=True)
    return scratch / "unpacked/usr/share/datasets/fashion-mnist"


def _grey_set(images: np.ndarray, labels: np.ndarray, class_names: Sequence[str]) -> InputSet:
    """A set from images of shape (n, height, width) whose values fit in a byte."""
    pixels = images.astype(np.uint8, copy=False)[..., None]
    return InputSet(images=pixels, labels=labels.astype(np.int64), class_names=list(class_names))


def _fetch(download: Download, cache: Path) -> list[np.ndarray]:
    """Download and read the four files. They are cached only if all their checksums are right."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = download(Path(scratch))
        arrays = _read_folder(folder)
        for name in CHECKSUMS:
            with written_whole(cache / f"{name}.gz") as target:
                shutil.copyfile(folder / f"{name}.gz", target)
    return arrays


def _read_folder(folder: Path) -> list[np.ndarray]:
    """The four arrays in a folder, once their checksums are found to be right."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder.")
    arrays = []
    for name in CHECKSUMS:
        spellings = (name, name.replace("-idx", ".idx"))  # some mirrors write a point
        paths = [folder / (spelling + suffix) for spelling in spellings for suffix in (".gz", "")]
        path = next(filter(Path.is_file, paths), None)
        if not path:
            raise ValueError(f"{folder} lacks {name}.gz.")
        array = read_idx(path)
        if array.dtype != np.uint8 or not _is_official(name, array):
            raise ValueError(f"{path} has the wrong checksum: it is damaged, or belongs to another data set.")
        arrays.append(array)
    return arrays


def _is_official(name: str, values: np.ndarray | None) -> bool:
    """Whether these values, written as IDX, would be the official file of this name."""
    if values is None:
        return False
    as_bytes = values.astype(np.uint8)
    header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)  # 8 is IDX's code for uint8
    checksum = hashlib.sha256(header + as_bytes.tobytes()).hexdigest()
    return checksum == CHECKSUMS[name] and np.array_equal(as_bytes, values)
