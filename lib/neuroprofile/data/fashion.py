"""Fashion-MNIST, from the first place that has it."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import platformdirs

from neuroprofile.data.fashion_download import DEBIAN_FOLDER, DEBIAN_PACKAGE, download_official
from neuroprofile.data.fashion_files import CHECKSUMS, matches, read_folder
from neuroprofile.data.image_set import ImageSet
from neuroprofile.files import PathLike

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
