"""The built-in data sets: Fashion-MNIST, from the first place that has it, and scikit-learn's digits."""

import hashlib
import os
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

from neuroprofile.images.image_set import ImageSet
from neuroprofile.images.reading.arrays import read_idx
from neuroprofile.storage.files import PathLike, written_whole

FOLDER_VARIABLE = "NEUROPROFILE_DATA"
OFFICIAL_ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
DEBIAN_PACKAGE = "dataset-fashion-mnist"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
FASHION_CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"]
FASHION_CLASSES += ["Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
# Of the unzipped bytes, because Debian recompressed the files.
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def load_fashion_mnist(folder: PathLike | None = None) -> tuple[ImageSet, ImageSet]:
    """The training and test sets: from `folder`, our cache, Debian's package or the official download."""
    arrays, names = find_or_fetch(folder, [download_official]), [*FASHION_CLASSES]
    train, test = (ImageSet(arrays[k][..., None], arrays[k + 1].astype(np.int64), names) for k in (0, 2))
    return train, test


def load_digits() -> tuple[ImageSet, ImageSet]:
    """Training and test sets of 8 x 8 images with values 0 to 16: always the same stratified 60/40 split."""
    from sklearn import datasets  # here, since it takes seconds to load
    from sklearn.model_selection import train_test_split

    digits = datasets.load_digits()
    images, labels = digits.images.astype(np.uint8)[..., None], digits.target.astype(np.int64)
    parts = train_test_split(np.arange(len(labels)), test_size=0.4, stratify=labels, random_state=0)
    train, test = (ImageSet(images[rows], labels[rows], list("0123456789")) for rows in parts)
    return train, test


def is_fashion_mnist(train: ImageSet, test: ImageSet) -> bool:
    """Whether these are Fashion-MNIST's pixels and labels in its order, whatever format they came in."""
    if train.images.shape != (60_000, 28, 28, 1) or test.images.shape != (10_000, 28, 28, 1):
        return False
    arrays = [np.asarray(train.images)[..., 0], train.labels, np.asarray(test.images)[..., 0], test.labels]
    return all(map(_is_official, CHECKSUMS, arrays))


def cache_folder() -> Path:
    library = Path(__file__).resolve().parents[2]
    if library.name == "lib" and (library.parent / "pyproject.toml").is_file():
        return library.parent / "data" / "raw"
    return platformdirs.user_cache_path("neuroprofile") / "fashion-mnist"


def named_folder() -> Path | None:
    """The folder in NEUROPROFILE_DATA: from here, or else from the shell that started JupyterLab."""
    if not (named := os.environ.get(FOLDER_VARIABLE)):
        return None
    here = Path(named).expanduser().absolute()
    return there if not here.exists() and (there := Path(os.environ.get("PWD", ""), named)).exists() else here


def find_or_fetch(folder: PathLike | None, downloads: Sequence[Callable[[Path], Path]]) -> list[np.ndarray]:
    """Fashion-MNIST's four arrays: from the folder named, or else from this machine or each download in turn."""
    named, cache = folder or named_folder(), cache_folder()
    failures: list[str] = []
    sources: list[Path | Callable[[Path], Path]] = [cache, DEBIAN_FOLDER, *downloads]
    for source in [Path(named).expanduser()] if named else sources:
        try:
            if isinstance(source, Path):
                return _read_folder(source)
            with tempfile.TemporaryDirectory() as scratch:
                arrays = _read_folder(fetched := source(Path(scratch)))
                for name in CHECKSUMS:
                    with written_whole(cache / f"{name}.gz") as target:
                        shutil.copyfile(fetched / f"{name}.gz", target)
                return arrays
        except (ValueError, OSError, ImportError, subprocess.SubprocessError) as error:
            failures.append(f"  {error}\n")
    remedy = f"copy them into {cache}, install Debian's package {DEBIAN_PACKAGE}, or connect to the network"
    remedy = "or name no folder to have them found or downloaded" if named else remedy
    found = f"Fashion-MNIST was not found:\n{''.join(failures)}"
    raise ValueError(f"{found}Set {FOLDER_VARIABLE} to a folder with its four files, {remedy}.")


def download_official(scratch: Path) -> Path:
    """Download the four files, and return their folder."""
    import pooch  # here, since only the study extra has it

    for name in CHECKSUMS:
        pooch.HTTPDownloader(timeout=30)(f"{OFFICIAL_ADDRESS}/{name}.gz", f"{scratch}/{name}.gz", None)
    return scratch


def download_debian_package(scratch: Path) -> Path:
    """The same from Debian's package, which is only unpacked. apt's state is private, so this needs no root."""
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "cache/archives/partial").mkdir(parents=True)
    run = partial(subprocess.run, cwd=scratch, capture_output=True, timeout=600)
    apt = ["apt-get", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}/cache"]
    run([*apt, "update"], check=False)  # one broken source fails it, though another may offer the package
    run([*apt, "download", DEBIAN_PACKAGE], check=True)
    run(["dpkg-deb", "-x", *map(str, scratch.glob("*.deb")), "unpacked"], check=True)
    return scratch / "unpacked/usr/share/datasets/fashion-mnist"


def _read_folder(folder: Path) -> list[np.ndarray]:
    arrays = []
    for name in CHECKSUMS:
        paths = [folder / (x + end) for x in (name, name.replace("-idx", ".idx")) for end in (".gz", "")]
        if not (path := next(filter(Path.is_file, paths), None)):
            raise ValueError(f"{folder} {f'lacks {name}.gz' if folder.is_dir() else 'is not a folder'}.")
        arrays.append(read_idx(path))
        if arrays[-1].dtype != np.uint8 or not _is_official(name, arrays[-1]):
            raise ValueError(f"{path} has the wrong checksum: it is damaged, or belongs to another data set.")
    return arrays


def _is_official(name: str, values: np.ndarray | None) -> bool:
    """Whether these values, written as IDX, would be the official file of this name."""
    if values is None or not np.array_equal(as_bytes := values.astype(np.uint8), values):
        return False
    header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
    return hashlib.sha256(header + as_bytes.tobytes()).hexdigest() == CHECKSUMS[name]
