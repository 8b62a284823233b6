"""The look of every figure: a seaborn theme, which is set on import, and a grid of panels to draw on.

The colours are Okabe and Ito's colour-blind palette. Markers or dashes repeat whatever a colour says.
Figures are made without pyplot, so a notebook shows each only once and none has to be closed.
"""

import functools
import math
from collections.abc import Callable, Sequence, Sized
from typing import Any

import seaborn as sns
from matplotlib import font_manager, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from neuroprofile.display import BLUE, GREEN, GREY, INK, ORANGE, PINK, RED, SKY, listed

WIDTH = 9.0  # inches, of a figure that fills the report's column
COLOURS = (BLUE, RED, GREEN, INK, PINK, ORANGE, SKY, GREY)
MARKERS = "osD^vPX*"  # one for each colour

_LABEL_HEIGHT = 0.6  # inches that a figure keeps for its legend and its axis label
_MOST_LEGEND_COLUMNS = 5  # more entries of ordinary length do not fit into WIDTH

# DejaVu Sans comes with matplotlib, but has no Chinese, Japanese or Korean letters. These fonts have them.
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "WenQuanYi Zen Hei",
    "WenQuanYi Micro Hei",
    "Droid Sans Fallback",
    "Hiragino Sans",
    "PingFang SC",
    "Microsoft YaHei",
    "Arial Unicode MS",
)


def _font_families() -> list[str]:
    """DejaVu Sans and the installed fallback fonts. matplotlib would warn of each one that is missing."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed)]


sns.set_theme(
    context="paper",
    style="ticks",
    palette=list(COLOURS),
    font_scale=1.1,
    color_codes=False,
    rc={
        "font.family": _font_families(),
        "pdf.fonttype": 42,  # embedded TrueType, since publishers refuse the default Type 3 fonts
        "text.parse_math": False,  # a class may be called "$a_$"
        "axes.edgecolor": GREY,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "grid.color": "#e8e8e8",
        "legend.frameon": False,
    },
)


def panels(
    count: int, columns: int, height: float, *, width: float = WIDTH, **sharing: Any
) -> tuple[Figure, list[Axes]]:
    """An empty figure and its `count` axes, in rows of at most `columns`.

    `height` is that of one row and `width` that of the figure, both in inches. `sharing` takes matplotlib's
    `sharex` and `sharey`.
    """
    columns = max(1, min(columns, count))
    rows = max(1, math.ceil(count / columns))
    figure = Figure(figsize=(width, rows * height + _LABEL_HEIGHT), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **sharing).ravel())
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def legend_above(figure: Figure, axes: Sequence[Axes]) -> None:
    """Replace the legends of the axes by one above the figure, or by none if it would have a single entry."""
    handle_of: dict[str, Artist] = {}
    for ax in axes:
        handles, labels = ax.get_legend_handles_labels()
        handle_of.update(zip(labels, handles, strict=True))
        ax.legend_ = None
    if len(handle_of) > 1:
        columns = min(len(handle_of), _MOST_LEGEND_COLUMNS)
        figure.legend(handle_of.values(), list(handle_of), loc="outside upper center", ncols=columns)


def undrawable(class_names: Sequence[str]) -> str | None:
    """A warning that names the classes whose letters no installed font has, or None if there are none."""
    missing = {letter for letter in "".join(class_names) if letter.isprintable()}
    for family in rcParams["font.family"]:
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        font = font_manager.get_font(path)
        missing = {letter for letter in missing if not font.get_char_index(ord(letter))}
    names = [name for name in class_names if missing.intersection(name)]
    if not names:
        return None
    return (
        f"No font here has the letters of {listed(names, 4)}, so figures show boxes after those classes' numbers. "
        "For Chinese, Japanese or Korean, install Noto Sans CJK and clear matplotlib's font cache."
    )


def unless_empty(plot: Callable[..., Figure]) -> Callable[..., Figure | None]:
    """Decorate a plotting function, so that it returns None if its first argument is None or has no rows."""

    @functools.wraps(plot)
    def guarded(table: Sized | None, *arguments: Any, **options: Any) -> Figure | None:
        if table is None or len(table) == 0:
            return None
        return plot(table, *arguments, **options)

    return guarded
