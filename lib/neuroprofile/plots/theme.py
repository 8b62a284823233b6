"""The one look of every figure, set on import.

The colours are Okabe and Ito's colour-blind palette, and never carry meaning alone.
"""

import functools
from collections.abc import Callable, Sequence, Sized
from typing import Any

from matplotlib import font_manager, rc, rcParams
from matplotlib.figure import Figure

from neuroprofile.display import BLUE, GREEN, GREY, INK, ORANGE, PINK, RED, SKY, listed

WIDTH = 9.0
COLOURS = (BLUE, RED, GREEN, INK, PINK, ORANGE, SKY, GREY)
MARKERS = "osD^vPX*"
DASHES = ("-", "--", "-.", ":")

_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "WenQuanYi Micro Hei"),
    *("Droid Sans Fallback", "Hiragino Sans", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS"),
)
_installed = {font.name for font in font_manager.fontManager.ttflist}

rc("font", size=10.56, family=["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in _installed)])
rc("text", color=".15", parse_math=False)  # a class may be called "$a_$"
rc("axes", axisbelow=True, edgecolor=GREY, linewidth=1, labelcolor=".15", titlesize="medium")
rc("axes.spines", top=False, right=False)
rc(("xtick", "ytick"), color=".15", labelsize=9.68)  # type: ignore[arg-type]
rc(("xtick.major", "ytick.major"), size=4.8, width=1)  # type: ignore[arg-type]
rc(("xtick.minor", "ytick.minor"), size=3.2, width=0.8)  # type: ignore[arg-type]
rc("grid", color="#e8e8e8")
rc("legend", fontsize=9.68, frameon=False)
rc("lines", linewidth=1.2, markersize=4.8, solid_capstyle="round")
rc("patch", edgecolor="white", force_edgecolor=True, linewidth=0.8)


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
    """One legend for all the axes, unless it would have a single entry."""
    entries = {text: mark for ax in axes for mark, text in zip(*ax.get_legend_handles_labels(), strict=True)}
    if len(entries) > 1:
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=min(len(entries), 5))


def undrawable(class_names: Sequence[str]) -> str | None:
    """A warning that names the classes whose letters no installed font has, or None."""
    wanted = (font_manager.FontProperties(family=[name]) for name in rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(each)) for each in wanted]
    letters = {letter for name in class_names for letter in name if letter.isprintable()}
    missing = {letter for letter in letters if not any(font.get_char_index(ord(letter)) for font in fonts)}
    if not (names := [name for name in class_names if missing.intersection(name)]):
        return None
    return (
        f"No font here has the letters of {listed(names, 4)}, so figures show boxes after those classes' numbers. "
        "For Chinese, Japanese or Korean, install Noto Sans CJK and clear matplotlib's font cache."
    )


def unless_empty(plot: Callable[..., Figure]) -> Callable[..., Figure | None]:
    """Make a plot give None where its first argument is None or a table without rows."""

    @functools.wraps(plot)
    def guarded(table: Sized | None, *arguments: Any, **options: Any) -> Figure | None:
        return plot(table, *arguments, **options) if table is not None and len(table) else None

    return guarded
