"""The one look of every figure: Okabe and Ito's colour-blind palette, never carrying meaning alone."""

import functools
from collections.abc import Callable, Sequence, Sized
from typing import Any, ParamSpec, cast

import seaborn as sns
from matplotlib import font_manager, rcParams
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from neuroprofile.display import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PINK,
    RED,
    SKY,
    listed,
    short,
)

Arguments = ParamSpec("Arguments")

WIDTH = 9.0
COLOURS = (BLUE, RED, GREEN, INK, PINK, ORANGE, SKY, GREY)
MARKERS = "osD^vPX*"
DASHES = ("-", "--", "-.", ":")

_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "WenQuanYi Micro Hei"),
    *("Droid Sans Fallback", "Hiragino Sans", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS"),
)
_installed = {font.name for font in font_manager.fontManager.ttflist}
sns.set_theme(
    context="paper",
    style="ticks",
    font_scale=1.1,
    rc={
        "text.parse_math": False,  # a class may be called "$a_$"
        "font.family": ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in _installed)],
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": GREY,
        "grid.color": "#e8e8e8",
        "legend.frameon": False,
    },
)


def panels(
    count: int, columns: int, height: float, *, width: float = WIDTH, **sharing: Any
) -> tuple[Figure, list[Any]]:
    """A figure with `count` axes in rows, each row `height` inches high."""
    columns = max(1, min(columns, count))
    rows = max(1, -(-count // columns))
    figure = Figure(figsize=(width, rows * height + 0.6), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **sharing).ravel())
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def legend_above(figure: Figure, axes: Sequence[Any]) -> None:
    entries = {
        label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if len(entries) > 1:
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=min(len(entries), 5))


def plain_log_ticks(axis: Axis, *, dense: bool = False) -> None:
    """Ordinary numbers on a logarithmic axis, whose default labels need the math parser."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if dense else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


@functools.cache
def fitted(line: str, points: float, size: float) -> str:
    """Cut short until it is at most so many points wide, in type of this size."""
    font = font_manager.FontProperties(size=size)
    for most in range(min(len(line), 80), 1, -1):
        if text_to_path.get_text_width_height_descent(short(line, most), font, False)[0] <= points:
            return short(line, most)
    return line[:1]


def wrapped(line: str, points: float, size: float, most: int = 3) -> str:
    """Broken between words into at most `most` lines of that width. Only what still overflows is cut short."""
    lines: list[str] = []
    for word in line.split():
        if lines and (len(lines) == most or fitted(longer := f"{lines[-1]} {word}", points, size) == longer):
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return "\n".join(fitted(each, points, size) for each in lines)


def undrawable(class_names: Sequence[str]) -> str | None:
    """A warning, if no font at hand has the letters of some."""
    fonts = [
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[name])))
        for name in rcParams["font.family"]
    ]
    letters = {letter for name in class_names for letter in name if letter.isprintable()}
    missing = {letter for letter in letters if not any(font.get_char_index(ord(letter)) for font in fonts)}
    if not (names := [name for name in class_names if missing.intersection(name)]):
        return None
    return (
        f"No font here has the letters of {listed(names, 4)}, so figures show boxes after those classes' numbers. "
        "For Chinese, Japanese or Korean, install Noto Sans CJK and clear matplotlib's font cache."
    )


def unless_empty(plot: Callable[Arguments, Figure]) -> Callable[Arguments, Figure | None]:
    """There is no figure of None, or of a table without rows, which is the plot's first argument."""

    @functools.wraps(plot)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Figure | None:
        table = cast(Sized | None, arguments[0])
        return plot(*arguments, **options) if table is not None and len(table) else None

    return guarded


# Each with what it measures.
DETECTORS = {
    "monitor": ("our monitor", "How badly the layers fit the predicted class, and how narrowly it won"),
    "monitor_no_logits": ("monitor without class scores", "The monitor, from the layers alone"),
    "monitor_no_layers": ("monitor without earlier layers", "The monitor, from one layer and the class scores"),
    "monitor_no_residual": ("monitor without the residual", "The monitor, blind to neurons that vary together"),
    "distance": ("the paper's distance", "How rare each activation is in the predicted class, summed"),
    "max_softmax": ("confidence", "The probability that the network gives its answer"),
    "deep_gini": ("confidence over all classes", "How evenly the probabilities are spread (DeepGini)"),
    "logit_gap": ("lead of the top class score", "The top class score minus the next"),
    "energy": ("size of the class scores", "A soft maximum of the class scores (energy)"),
    "mahalanobis": ("Mahalanobis distance", "The way to the class's mean, allowing for its spread"),
    "relative_mahalanobis": ("relative Mahalanobis distance", "That, minus the same for all classes together"),
    "likelihood_surprise": ("surprise by likelihood", "How thinly the class's training images lie around it"),
    "distance_surprise": ("surprise by distance", "The way to the nearest image, over its way to another class"),
    "neighbours": ("nearest neighbours", "The angle to the nearest training images, in one layer"),
    "neighbours_gap": ("neighbours with class scores", "That, joined with the lead of the top class score"),
    "neighbours_layers": ("neighbours with earlier layers", "The same, with the earlier layers that the monitor reads"),
}  # fmt: skip
_NAMES = {name: words for name, (words, _) in DETECTORS.items()} | {
    "risk": "our risk",
    "averaged": "confidence over views",
    "rotation_bounded": "small rotation",
    "rotation_smallest": "smallest failing turn",
    "rotation_random": "failure at a random turn",
    "rotation_confident": "confident turned failure",
    "rotation_matched": "failure among equal turns",
    "rotation_survivors": "turned and still right",
    "errors": "unchanged, yet wrong",
    "combination": "turn, shift and scale",
    "jpeg": "JPEG",
    "pixel_noise": "strong noise",
    "fgsm": "one-step attack",
    "pgd": "many-step attack",
    "blur_control": "turned and back",
}


def plain(name: str) -> str:
    """Of a detector, a set or a family. Never of a class, whose name is the user's."""
    return _NAMES.get(name, name.replace("_", " "))
