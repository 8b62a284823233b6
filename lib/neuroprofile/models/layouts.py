"""Finding the layout in which a model takes its input, by making the probe call in each plausible one."""

import math
import re

from neuroprofile.data.dataset import IMAGES
from neuroprofile.models.base import Backend, on_one_line
from neuroprofile.models.plan import InputLayout
from neuroprofile.models.probe import CallFailed, ProbeCall, Shape, probe_inputs

MAX_CHANNELS = 4  # as in RGBA; a longer axis is taken for a height or a width

_CONVERT = (
    "To convert image files to another size or number of channels, use --set "
    "image_shape=H,W,C (in Python, shape=)."
)
_CHOOSE_COLUMNS = (
    "For a table, name the model's features in order with --feature-columns (in Python, feature_columns=)."
)
# No framework has an exception for an input of the wrong size, so only the words of its message tell.
_ABOUT_SIZE = re.compile(
    r"\b((re)?shapes?|sizes?|dim(ension)?s?|channels?|elements|height|width|rank|\dD input|values to unpack)\b",
    re.IGNORECASE,
)
# Faults in a model's own code, whatever they mention, as in "'tuple' object has no attribute 'shape'".
_NEVER_ABOUT_SIZE = (AttributeError, ImportError, KeyError, MemoryError, NameError, TypeError)


def probed(backend: Backend, shape: Shape) -> tuple[InputLayout, ProbeCall]:
    """The first layout in which the model takes inputs of this shape, and its probe call. Raises `CallFailed`."""
    layouts = layouts_for(backend, shape)
    are_images = backend.input_kind == IMAGES and len(shape) > 1
    noun, remedy = ("images", _CONVERT) if are_images else ("rows", _CHOOSE_COLUMNS)
    if not layouts:
        raise CallFailed(
            f"The model takes inputs of shape {backend.input_shape}, but the {noun} have shape {shape}. {remedy}"
        )
    errors = []
    for layout in layouts:
        try:
            return layout, backend.probe(probe_inputs(shape), layout)
        except CallFailed as failure:
            errors.append(failure.__cause__ or failure)
    # A wrong layout fails on its size before it reaches the model's real fault, so any other error comes first.
    for error in errors:
        if not _may_be_about_size(backend, error):
            raise CallFailed(
                f"The model fails when it is called on a batch of {noun}. Check that it runs by itself, "
                f"with the batch as its only input. Its error was {_described(error)}"
            ) from error
    raise CallFailed(
        f"The model cannot be called on {noun} of shape {shape}: {_described(errors[0])} {remedy}"
    ) from errors[0]


def layouts_for(backend: Backend, shape: Shape) -> list[InputLayout]:
    """The layouts for inputs of this shape that fit the model's declared input, the likeliest first."""
    declared = backend.input_shape
    fixed = fixed_input_shape(backend)
    size = math.prod(shape)
    layouts = [InputLayout(shape)]
    is_image = backend.input_kind == IMAGES  # other arrays have no channels to move
    if is_image and len(shape) == 3:
        height, width, channels = shape
        is_channels_first_already = height <= MAX_CHANNELS < channels
        prefers_moving = backend.channels_first and not is_channels_first_already
        layouts.insert(
            0 if prefers_moving else 1, InputLayout((channels, height, width), channels_moved=True)
        )
        layouts.append(InputLayout((size,), channels_moved=prefers_moving))
        if channels == 1:
            layouts.append(InputLayout((height, width)))
    elif is_image and len(shape) == 2:
        layouts += [InputLayout((size,)), InputLayout((*shape, 1))]
        layouts.insert(0 if backend.channels_first else len(layouts), InputLayout((1, *shape)))
    elif fixed and math.prod(fixed) == size:
        layouts.append(InputLayout(fixed))
    return [layout for layout in layouts if declared is None or _fits(layout.shape, declared)]


def fixed_input_shape(backend: Backend) -> Shape | None:
    """The model's declared input shape, if that leaves no size open."""
    declared: tuple = backend.input_shape or (None,)
    return None if None in declared else declared


def _fits(shape: Shape, declared: tuple[int | None, ...]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(wanted in (None, size) for size, wanted in zip(shape, declared, strict=True))


def _may_be_about_size(backend: Backend, error: BaseException) -> bool:
    """Whether inputs of another size might avoid this error, given that they fit the model's declared input."""
    if fixed_input_shape(backend) or isinstance(error, _NEVER_ABOUT_SIZE):
        return False
    return _ABOUT_SIZE.search(_described(error)) is not None


def _described(error: BaseException) -> str:
    """An error's kind and message on one line, without the arguments' shapes and the stack that Keras adds."""
    message = str(error).partition("Arguments received by")[0]
    message = re.sub(r"\x1b\[\d+m", "", message)  # Keras's bold type
    message = re.sub(r'(?m)^ *File ".*$', "", message)
    return f"{type(error).__name__}: {on_one_line(message)[:400]}"
