"""The four files of Fashion-MNIST: their checksums, and reading and caching only what matches them."""

import hashlib
import shutil
from pathlib import Path

import numpy as np

from neuroprofile.data.idx import byte_header, read_idx
from neuroprofile.files import written_whole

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
