"""The explorer's three charts.

They are bqplot widgets, which take new data in place. Redrawing with matplotlib is too slow to follow a slider.
Sizes and margins are in pixels, and were chosen by eye.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import bqplot as bq
import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, MaxNLocator

from neuroprofile.display import BLUE, GREEN, INK, RED, SET_STYLES, SKY

# Colours that follow JupyterLab's light or dark theme, as a chart's background does.
_THEME_INK = f"var(--jp-ui-font-color1, {INK})"
_THEME_BLUE = f"var(--jp-brand-color1, {BLUE})"
_MAX_TICKS = 6  # on an axis
_HISTOGRAM_HEIGHT = 0.62  # of its row, which leaves room for the label above
_LABEL_HEIGHT = 0.78  # of a row, at which its label stands
_BIN_GAP = 1 / 30  # of a bin's width, left blank on each side
_SPIKE_HALF_WIDTH = 1 / 100  # of the x axis, for a bin that has no width of its own


class Chart(bq.Figure):
    """A chart with an x axis, and a dashed vertical line that marks the current image.

    Attributes:
        x: The horizontal scale.
        x_axis: The axis that shows it.
        unit: A vertical scale from 0 to 1, which a line uses unless it is given another.
    """

    axes: list[bq.Axis]
    marks: list[bq.Mark]

    def __init__(self, x: bq.Scale, label: str, **axis_options: Any) -> None:
        margins = {"top": 8, "bottom": 42, "left": 64, "right": 56}
        super().__init__(fig_margin=margins, layout={"width": "auto", "height": "260px"}, padding_y=0)
        self.x = x
        self.unit = bq.LinearScale(min=0, max=1)
        self.x_axis = self.add_axis(x, label, "bottom", **axis_options)
        self._marker = self.add_line(_THEME_INK, line_style="dashed", y=[0, 1])

    def add_axis(self, scale: bq.Scale, label: str, side: str, **options: Any) -> bq.Axis:
        """Add an axis at the "bottom", "left" or "right". `options` go to `bqplot.Axis`."""
        axis = bq.Axis(
            scale=scale,
            label=label,
            side=side,
            orientation="horizontal" if side == "bottom" else "vertical",
            label_offset={"bottom": "34px", "left": "52px", "right": "44px"}[side],
            grid_lines="none",
            **options,
        )
        self.axes = [*self.axes, axis]  # a widget notices an assignment, but not an `append`
        return axis

    def add_line(
        self, colour: str, scale: bq.Scale | None = None, width: float = 1.6, **options: Any
    ) -> bq.Lines:
        """Add a line behind the earlier ones. `options` go to `bqplot.Lines`."""
        scales = {"x": self.x, "y": scale or self.unit}
        line = bq.Lines(scales=scales, colors=[colour], stroke_width=width, **options)
        self.marks = [line, *self.marks]
        return line

    def add_bars(self, colour: str, scale: bq.Scale | None = None, opacity: float = 0.8) -> bq.Lines:
        """Add a filled outline, for `_set_bars` to shape."""
        return self.add_line(colour, scale, width=0, fill="inside", fill_opacities=[opacity])

    def mark(self, x: float) -> None:
        """Move the dashed line."""
        self._marker.x = [x, x]


class DistanceHistograms(Chart):
    """A histogram of distances for each set of images, with the first set on top.

    `edges` are the edges of the bins, on a logarithmic axis. A distance beyond them counts in the outermost bin.
    """

    def __init__(self, set_names: Sequence[str], edges: np.ndarray) -> None:
        distance_scale = bq.LogScale(min=edges[0], max=edges[-1])
        ticks = _round_log_ticks(edges[0], edges[-1])
        super().__init__(distance_scale, "distance (nats, log scale)", tick_values=ticks, tick_format=",~g")
        n_sets = len(set_names)
        row_bottoms = np.linspace(1, 0, n_sets + 1)[1:]
        self._edges = edges
        self._row_bottoms = dict(zip(set_names, row_bottoms, strict=True))
        self._bars = {}
        for name in set_names:
            colour, _line_style = SET_STYLES[name]
            self._bars[name] = self.add_bars(_THEME_INK if colour == INK else colour)
        # The browser draws the labels before the first `show`, and fails without text.
        self._labels = bq.Label(
            text=list(set_names),
            x=np.zeros(n_sets),
            y=row_bottoms + _LABEL_HEIGHT / n_sets,
            scales={"x": self.unit, "y": self.unit},
            colors=[_THEME_INK],
            default_size=11,
            font_weight="normal",
        )
        self.marks = [*self.marks, self._labels]

    def show(self, distances_by_set: Mapping[str, np.ndarray], distance: float) -> None:
        """Draw each set's distances, and say where the current image's `distance` ranks among them."""
        edges = self._edges
        labels = []
        for name, distances in distances_by_set.items():
            counts, _ = np.histogram(distances.clip(edges[0], edges[-1]), edges)
            heights = _HISTOGRAM_HEIGHT / len(distances_by_set) * counts / max(1, counts.max())
            _set_bars(self._bars[name], edges[:-1], edges[1:], heights, self._row_bottoms[name])
            if len(distances):
                labels.append(
                    f"{name}: {(distances <= distance).mean():.0%} of {len(distances):,} are at or below this image"
                )
            else:
                labels.append(f"{name}: no images")
        self._labels.text = labels
        self.mark(np.clip(distance, edges[0], edges[-1]))


class RotationCurves(Chart):
    """An image's distance and confidence at each angle of rotation. Angles with a wrong prediction are shaded."""

    def __init__(self) -> None:
        angle_scale = bq.LinearScale(min=-180, max=180)
        distance_scale = bq.LinearScale(min=0)
        super().__init__(angle_scale, "rotation (degrees)", tick_values=[-180, -90, 0, 90, 180])
        self.distance_axis = self.add_axis(
            distance_scale, "distance (nats)", "left", label_color=_THEME_BLUE, tick_format=",~g"
        )
        # Stated, since bqplot would spread its own ticks over the padded scale, from -1% to 101%.
        ticks = [0, 0.25, 0.5, 0.75, 1]
        self.add_axis(
            self.unit, "confidence (dotted)", "right", label_color=GREEN, tick_format=".0%", tick_values=ticks
        )
        self._distance = self.add_line(_THEME_BLUE, distance_scale)
        self._confidence = self.add_line(GREEN, width=2.4, line_style="dotted")
        self._shading = self.add_bars(RED, opacity=0.22)

    def show(self, curve: pd.DataFrame, angle: float) -> None:
        """Draw the table of `Probe.whole_rotation`, and mark the current `angle`."""
        angles = curve.angle.to_numpy(float)
        _fit_axis(self.distance_axis, 0, curve.distance.max())
        _set_line(self._distance, angles, curve.distance.to_numpy())
        _set_line(self._confidence, angles, curve.confidence.to_numpy())
        half_step = (angles[1] - angles[0]) / 2
        left, right = np.clip([angles - half_step, angles + half_step], -180, 180)
        _set_bars(self._shading, left, right, curve.fails.to_numpy(float))
        self.mark(angle)


class NeuronHistogram(Chart):
    """One neuron's activations on the training images of one class."""

    def __init__(self) -> None:
        super().__init__(bq.LinearScale(), "activation", tick_format=",~g")
        share_scale = bq.LinearScale(min=0)
        self._share_axis = self.add_axis(share_scale, "share of the class", "left", tick_format="~%")
        self._bars = self.add_bars(SKY, share_scale)

    def show(self, bins: pd.DataFrame, activation: float) -> None:
        """Draw the table of `ProfileModel.histogram`, and mark the current image's `activation`."""
        left = bins["left"].to_numpy()
        right = bins["right"].to_numpy()
        counts = bins["count"].to_numpy()
        # A neuron that never varied has a bin without width, which is widened so that it can be seen.
        axis_length = abs(activation - left[0]) or 1
        inset = np.where(left == right, -_SPIKE_HALF_WIDTH * axis_length, _BIN_GAP * (right - left))
        left, right = left + inset, right - inset
        shares = counts / counts.sum()
        _fit_axis(self.x_axis, min(left[0], activation), max(right[-1], activation))
        _fit_axis(self._share_axis, 0, shares.max())
        _set_bars(self._bars, left, right, shares)
        self.mark(activation)


def _fit_axis(axis: bq.Axis, low: float, high: float) -> None:
    """Make a linear axis cover `low` to `high`, with ticks at round numbers. bqplot's own ticks are seldom round."""
    if not high > low:  # also if it is NaN, as the distance is for a class without histograms
        high = low + 1
    ticks = MaxNLocator(_MAX_TICKS - 1, steps=[1, 2, 5, 10]).tick_values(low, high)
    with axis.scale.hold_sync():
        axis.scale.min = ticks[0]
        axis.scale.max = ticks[-1]
    axis.tick_values = ticks


def _round_log_ticks(low: float, high: float) -> np.ndarray:
    """Round numbers between `low` and `high`, for the ticks of a logarithmic axis."""
    for multiples in ((1, 2, 5), (1, 3), (1,)):
        ticks = np.asarray(LogLocator(subs=multiples, numticks=100).tick_values(low, high))
        ticks = ticks[(low <= ticks) & (ticks <= high)]
        if len(ticks) <= _MAX_TICKS:
            break
    return ticks


def _set_line(line: bq.Lines, x: np.ndarray, y: np.ndarray) -> None:
    """Send both coordinates to the browser in one message, so that it never draws new x with old y."""
    with line.hold_sync():
        line.x = x
        line.y = y


def _set_bars(
    line: bq.Lines, left: np.ndarray, right: np.ndarray, heights: np.ndarray, bottom: float = 0.0
) -> None:
    """Draw bars as one outline through the four corners of each, since bqplot's own bars cannot differ in width."""
    x = np.column_stack([left, left, right, right]).ravel()
    y = bottom + np.outer(heights, [0, 1, 1, 0]).ravel()
    _set_line(line, x, y)
