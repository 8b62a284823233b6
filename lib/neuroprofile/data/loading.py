"""One way in for every kind of image file."""

import errno
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from neuroprofile.data import limits
from neuroprofile.data.array_files import is_array_file, load_array_file
from neuroprofile.data.folders import decoded, load_folder, load_picture
from neuroprofile.data.framing import Framing, framed
from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.labels import checked_class_names
from neuroprofile.data.layout import Shape, checked_shape
from neuroprofile.data.picture_files import is_picture
from neuroprofile.data.streams import first_bytes
from neuroprofile.data.text_lines import is_text
from neuroprofile.files import PathLike

if TYPE_CHECKING:
    from neuroprofile.models.preprocess import Preprocess


def load_images(
    path: PathLike,
    *,
    class_names: Iterable[str] | None = None,
    shape: Sequence[int] | None = None,
    preprocess: "Preprocess | None" = None,
    lazy: bool = False,
) -> ImageSet:
    """Read an IDX, .npy, .npz, CSV or picture file, or a folder of pictures. Values are not rescaled.

    Text labels and folder names follow `class_names`, or else sorted order; integer labels stay as they are.
    `shape` is (height, width) or (height, width, channels). It folds flat rows and settles ambiguous
    layouts, and pictures are converted to it. `ShapeNeeded` is raised where giving it would help.
    A `preprocess` resizes and crops the images instead, if it says how. With `lazy`, pictures and large
    arrays are read only when `images` is sliced.
    """
    return load_with_channels(path, class_names, shape, None, preprocess, lazy=lazy)


def load_with_channels(
    path: PathLike,
    class_names: Iterable[str] | None,
    shape: Sequence[int] | None,
    channels: int | None,
    preprocess: "Preprocess | None",
    *,
    lazy: bool,
) -> ImageSet:
    """Pictures are converted to `channels`, unless `shape` has another number."""
    source, names, lengths = Path(path).expanduser(), checked_class_names(class_names), checked_shape(shape)
    framing = preprocess.framing if preprocess else Framing()
    if lengths is not None:
        limits.check_image_size(source, *lengths[:2])
    try:
        if not _holds_pictures(source):
            data = _load_file(source, names, lengths, lazy)
            images = framed(data.images, framing)
            return replace(data, images=images if lazy or images is data.images else np.asarray(images))
        channels = (*lengths[2:], channels)[0] if lengths else channels
        channels = channels or (preprocess.channels if preprocess else None)
        framing = framing or replace(framing, resize=lengths and lengths[:2])
        data = (load_folder if source.is_dir() else load_picture)(source, names, channels, framing)
        data = replace(data, levels=data.images.levels, caution=data.images.caution)
        if data.caution:
            warnings.warn(data.caution, stacklevel=3)
        return data if lazy else replace(data, images=decoded(data.images, source, bool(framing)))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(f"{source} does not fit") from error
        remedy = " Check the path and its permissions." * isinstance(
            error, PermissionError | FileNotFoundError
        )
        raise ValueError(
            f"{error.filename or source} cannot be read ({error.strerror or error}).{remedy}"
        ) from error


def _holds_pictures(path: Path) -> bool:
    if not path.is_dir() and not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {cause}. Name a file of images, or a folder of pictures.")
    return path.is_dir() or (not is_array_file(first_bytes(path)) and is_picture(path))


def _load_file(path: Path, class_names: list[str] | None, shape: Shape | None, lazy: bool) -> ImageSet:
    start = first_bytes(path)
    if is_array_file(start):
        return load_array_file(path, class_names, shape, lazy)
    if is_text(start):
        # Imported here because pandas takes longer to load than the rest of this package.
        from neuroprofile.data.tables import load_table

        return load_table(path, class_names, shape)
    raise ValueError(
        f"{path} is damaged, or in a format that cannot be read. Use IDX, .npy, .npz, CSV, a picture such as "
        ".png or .jpg, or a folder of pictures."
    )
