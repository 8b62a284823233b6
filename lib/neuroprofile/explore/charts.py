"""The explorer's three charts, as widgets that take new data in place: matplotlib is too slow to follow a slider.

In each, a dashed line marks the image in hand.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import bqplot as bq
import numpy as np
import pandas as pd

from neuroprofile.display import BLUE, GREEN, INK, RED, SET_STYLES, SKY


class Chart(bq.Figure):
    """Heights run from 0 to 1 on `unit`, unless a mark is given a scale of its own."""

    axes: list[bq.Axis]
    marks: list[bq.Mark]

    def __init__(self, x: bq.Scale, label: str, **axis: Any) -> None:
        margins = {"top": 8, "bottom": 42, "left": 52, "right": 46}
        super().__init__(fig_margin=margins, layout={"width": "auto", "height": "230px"}, padding_y=0)
        self.x, self.unit = x, bq.LinearScale(min=0, max=1)
        self.add_axis(x, label, "bottom", **axis)
        self._in_hand = self.add_line(INK, line_style="dashed", y=[0, 1])

    def add_axis(self, scale: bq.Scale, label: str, side: str, **options: Any) -> None:
        orientation = "horizontal" if side == "bottom" else "vertical"
        style = {"grid_lines": "none", "label_offset": "34px" if side == "bottom" else "38px", "num_ticks": 5}
        axis = bq.Axis(scale=scale, label=label, side=side, orientation=orientation, **style | options)
        self.axes = [*self.axes, axis]

    def add_line(self, colour: str, scale: bq.Scale | None = None, **options: Any) -> bq.Lines:
        scales = {"x": self.x, "y": scale or self.unit}
        line = bq.Lines(scales=scales, colors=[colour], **{"stroke_width": 1.6} | options)
        self.marks = [line, *self.marks]
        return line

    def add_bars(self, colour: str, scale: bq.Scale | None = None, opacity: float = 0.8) -> bq.Lines:
        style = {"fill": "inside", "fill_opacities": [opacity], "opacities": [opacity], "stroke_width": 1}
        return self.add_line(colour, scale, **style)

    def mark(self, value: float) -> None:
        self._in_hand.x = [value, value]


class DistanceAmong(Chart):
    """A histogram on the logarithmic `edges` for each set of distances, the first on top."""

    def __init__(self, names: Sequence[str], edges: np.ndarray) -> None:
        nats = bq.LogScale(min=edges[0], max=edges[-1])
        super().__init__(nats, "distance (nats, log scale)", tick_format=",.0f")
        self._edges, self._ridges = edges, {name: self.add_bars(SET_STYLES[name][0]) for name in names}
        self._bases = dict(zip(names, np.linspace(1, 0, len(names) + 1)[1:], strict=True))
        places = {"x": np.zeros(len(names)), "y": np.array(list(self._bases.values())) + 0.7 / len(names)}
        style = {"colors": [INK], "default_size": 11, "font_weight": "normal"}
        # The browser draws the label before the first `show`, and throws if it has no text.
        self._texts = bq.Label(text=list(names), scales={"x": self.unit, "y": self.unit}, **places, **style)
        self.marks = [*self.marks, self._texts]

    def show(self, sets: Mapping[str, np.ndarray], distance: float) -> None:
        edges = self._edges
        for name, values in sets.items():
            counts = np.histogram(values.clip(edges[0], edges[-1]), edges)[0]
            heights = 0.85 / len(sets) * counts / max(1, counts.max())
            _set_bars(self._ridges[name], edges[:-1], edges[1:], heights, self._bases[name])
        self._texts.text = [f"{name}: {_standing(distance, values)}" for name, values in sets.items()]
        self.mark(np.clip(distance, edges[0], edges[-1]))


class AlongRotation(Chart):
    """Distance and confidence, for the table of `Probe.whole_rotation`. Failing angles are shaded."""

    def __init__(self) -> None:
        degrees, nats = bq.LinearScale(min=-180, max=180), bq.LinearScale(min=0)
        super().__init__(degrees, "rotation (degrees)", tick_values=[-180, -90, 0, 90, 180])
        self.add_axis(nats, "distance (nats)", "left", label_color=BLUE, tick_format="~s")
        self.add_axis(self.unit, "confidence (dotted)", "right", label_color=GREEN, tick_format=".0%")
        self._distance = self.add_line(BLUE, nats)
        self._confidence = self.add_line(GREEN, line_style="dotted")
        self._failing = self.add_bars(RED, opacity=0.13)

    def show(self, curve: pd.DataFrame, angle: float) -> None:
        angles, reach = curve.angle.to_numpy(float), (curve.angle[1] - curve.angle[0]) / 2
        _set_line(self._distance, angles, curve.distance.to_numpy())
        _set_line(self._confidence, angles, curve.confidence.to_numpy())
        left, right = np.clip([angles - reach, angles + reach], -180, 180)
        _set_bars(self._failing, left, right, curve.fails.to_numpy(float))
        self.mark(angle)


class NeuronBins(Chart):
    """The table of `ProfileModel.histogram`."""

    def __init__(self) -> None:
        super().__init__(bq.LinearScale(), "activation")
        self.add_axis(shares := bq.LinearScale(min=0), "share of the class", "left", tick_format=".0%")
        self._bars = self.add_bars(SKY, shares)

    def show(self, bins: pd.DataFrame, activation: float) -> None:
        left, right, counts = (bins[name].to_numpy() for name in ("left", "right", "count"))
        # A gap parts the bins. One that holds a single exact value has no width, so it is given some.
        inset = np.where(left == right, -(abs(activation - left[0]) or 1) / 100, (right - left) / 30)
        _set_bars(self._bars, left + inset, right - inset, counts / counts.sum())
        self.mark(activation)


def _standing(distance: float, others: np.ndarray) -> str:
    return f"{(others <= distance).mean():.0%} of {len(others):,} at or below" if len(others) else "no images"


def _set_line(line: bq.Lines, x: np.ndarray, y: np.ndarray) -> None:
    with line.hold_sync():
        line.x, line.y = x, y


def _set_bars(line: bq.Lines, left: Any, right: Any, heights: np.ndarray, base: float = 0.0) -> None:
    """Bars as one outline, since bqplot's own cannot differ in width."""
    x = np.column_stack([left, left, right, right]).ravel()
    _set_line(line, x, base + np.outer(heights, [0, 1, 1, 0]).ravel())
