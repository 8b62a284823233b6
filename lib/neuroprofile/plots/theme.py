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

from neuroprofile.wording import listed

Arguments = ParamSpec("Arguments")

WIDTH = 9.0
INK, FAINT = "#222222", "#bbbbbb"
BLUE, ORANGE, GREEN, RED, PINK, SKY, GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#777777",
)
COLOURS = (BLUE, RED, GREEN, INK, PINK, ORANGE, SKY, GREY)
MARKERS = "osD^vPX*"
DASHES = ("-", "--", "-.", ":")
SET_STYLES = {
    "train": (GREY, "-"),
    "test": (BLUE, "--"),
    "noise": (INK, ":"),
    "rotation": (RED, "-"),
    "rotation_bounded": (ORANGE, "-."),
}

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


def short(label: object, most: int = 24) -> str:
    text = " ".join(str(label).split())
    return text if len(text) <= most else f"{text[: most - 1]}…"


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
