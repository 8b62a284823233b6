"""What the caller asks of a reader, whatever the format."""

from typing import Any, NamedTuple

from neuroprofile.images.framing import Framing

Shape = tuple[int, ...]


class ReadOptions(NamedTuple):
    """The checked arguments of `load_images`. Each reader uses those that concern its format."""

    class_names: list[str] | None = None
    label_column: str | None = ""  # None to look for a usual heading, and "" for no labels
    shape: Shape | None = None  # (height, width) or (height, width, channels), which an array must fit
    channels: int | None = None  # what pictures are converted to; None for grey unless one has colour
    framing: Framing = Framing()  # how pictures are resized and cropped
    preprocess: Any = None  # the `Preprocess` to undo, where a data set object has applied it already
    lazy: bool = True  # whether a large array may stay on disk
