"""One way in for every kind of image file."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from neuroprofile.data import limits
from neuroprofile.data.array_files import is_array_file, load_array_file
from neuroprofile.data.folders import load_folder, load_picture
from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.labels import checked_class_names
from neuroprofile.data.layout import Shape, checked_shape
from neuroprofile.data.pictures import is_picture
from neuroprofile.data.streams import first_bytes
from neuroprofile.data.text_lines import is_text
from neuroprofile.files import PathLike


def load_images(
    path: PathLike, *, class_names: Iterable[str] | None = None, shape: Sequence[int] | None = None
) -> ImageSet:
    """Read an IDX, .npy, .npz, CSV or picture file, or a folder of pictures. Values are not rescaled.

    Text labels and folder names follow `class_names`, or else sorted order; integer labels stay as they are.
    `shape` is (height, width) or (height, width, channels). It folds flat rows and settles ambiguous
    layouts, and pictures are converted to it. `ShapeNeeded` is raised where giving it would help.
    """
    source, names, lengths = Path(path).expanduser(), checked_class_names(class_names), checked_shape(shape)
    if lengths is not None:
        limits.check_image_size(source, *lengths[:2])
    try:
        return _load(source, names, lengths)
    except OSError as error:
        raise ValueError(
            f"{error.filename or source} cannot be read ({error.strerror or error}). Check the path and its "
            "permissions."
        ) from error


def _load(path: Path, class_names: list[str] | None, shape: Shape | None) -> ImageSet:
    if path.is_dir():
        return load_folder(path, class_names, shape)
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {cause}. Name a file of images, or a folder of pictures.")
    start = first_bytes(path)
    if is_array_file(start):
        return load_array_file(path, class_names, shape)
    if is_picture(path):
        return load_picture(path, class_names, shape)
    if is_text(start):
        # Imported here because pandas takes longer to load than the rest of this package.
        from neuroprofile.data.tables import load_table

        return load_table(path, class_names, shape)
    raise ValueError(
        f"{path} is damaged, or in a format that cannot be read. Use IDX, .npy, .npz, CSV, a picture such as "
        ".png or .jpg, or a folder of pictures."
    )
