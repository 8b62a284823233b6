"""Axes and marks as SVG text. A matplotlib figure takes too long to follow a slider."""

from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator

from neuroprofile.plots.theme import GREY, INK

WIDTH = 400


@dataclass(frozen=True)
class Scale:
    """Places values from `low` to `high` at pixels from `start` to `end`, and those outside at the ends."""

    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def __call__(self, values: Any) -> Any:
        spaced = np.log if self.log else np.asarray
        inside = np.clip(values, self.low, self.high)
        return np.interp(spaced(inside), spaced([self.low, self.high]), [self.start, self.end])

    def ticks(self, most: int = 6) -> list[float]:
        locators: list[Any] = [MaxNLocator(most - 1, steps=[1, 2, 5, 10])]
        if self.log and self.high > 5 * self.low:
            locators = [LogLocator(subs=subs, numticks=99) for subs in ((1, 2, 5), (1, 3), (1,))]
        for locator in locators:
            ticks = [t for t in locator.tick_values(self.low, self.high) if self.low <= t <= self.high]
            if len(ticks) <= most:
                break
        return ticks


def drawing(marks: list[str], height: float, description: str) -> str:
    return (
        f'<svg role="img" aria-label="{escape(description)}" viewBox="0 0 {WIDTH} {height}" font-size="12" '
        f'style="display:block;width:100%;max-width:{1.3 * WIDTH:.0f}px">{"".join(marks)}</svg>'
    )


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{INK}">{escape(words)}</text>'


def line(xs: Any, ys: Any, colour: str, *, width: float = 1.6, dashed: bool = False) -> str:
    """A line through pixels, with a gap wherever `ys` is NaN."""
    steps, drawing_on = [], False
    for x, y in zip(xs, ys, strict=True):
        if known := not np.isnan(y):
            # A step of no length leaves a dot where a point has gaps on both sides.
            steps.append(f"L{x:.1f} {y:.1f}" if drawing_on else f"M{x:.1f} {y:.1f}h0")
        drawing_on = known
    dashes = ' stroke-dasharray="4 4"' if dashed else ""
    return (
        f'<path d="{"".join(steps)}" fill="none" stroke="{colour}" stroke-width="{width}" '
        f'stroke-linecap="round" stroke-linejoin="round"{dashes}/>'
    )


def bars(lefts: Any, rights: Any, tops: Any, bottom: float, colour: str, *, opacity: float = 1) -> str:
    """Upright bars. Each is at least a pixel wide and high, so that a rare value still shows."""
    outlines = "".join(
        f"M{left:.1f} {bottom:.1f}V{min(top, bottom - 1):.1f}H{max(right, left + 1):.1f}V{bottom:.1f}z"
        for left, right, top in np.broadcast(lefts, rights, tops)
    )
    return f'<path d="{outlines}" fill="{colour}" fill-opacity="{opacity}"/>'


def x_axis(scale: Scale, y: float, title: str, ticks: list[float] | None = None) -> str:
    marks = [line([scale.start, scale.end], [y, y], GREY, width=1)]
    for tick in scale.ticks() if ticks is None else ticks:
        x = scale(tick)
        marks += [line([x, x], [y, y + 4], GREY, width=1), text(x, y + 16, f"{tick:,g}")]
    return "".join([*marks, text((scale.start + scale.end) / 2, y + 32, title)])


def y_axis(scale: Scale, x: float, title: str, spec: str = ",g") -> str:
    marks = [line([x, x], [scale.start, scale.end], GREY, width=1)]
    for tick in scale.ticks(4):
        y = scale(tick)
        marks += [line([x - 4, x], [y, y], GREY, width=1), text(x - 7, y + 4, format(tick, spec), "end")]
    return "".join([*marks, text(x, scale.end - 7, title, "start")])
