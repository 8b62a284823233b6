"""The explorer's three charts. In each, a dashed line marks the image in hand."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from neuroprofile.plots.theme import BLUE, FAINT, GREEN, INK, RED, SET_STYLES, SKY
from neuroprofile.study.explorer import svg
from neuroprofile.study.explorer.svg import WIDTH, Scale

_LEFT, _RIGHT = 56, WIDTH - 20
_RIDGE_HEIGHT = 46


def distance_among(sets: Mapping[str, np.ndarray], edges: np.ndarray, distance: float) -> str:
    """A histogram on the logarithmic `edges` for each set of distances, with the share at or under `distance`."""
    x = Scale(edges[0], edges[-1], 120, _RIGHT, log=True)
    marks, standings = [], []
    for number, (name, values) in enumerate(sets.items(), 1):
        base = number * _RIDGE_HEIGHT
        counts = np.histogram(values.clip(edges[0], edges[-1]), edges)[0]
        filled = np.flatnonzero(counts)
        tops = base - (_RIDGE_HEIGHT - 8) * counts[filled] / max(1, counts.max())
        standing = f"{(values <= distance).mean():.0%} at or below" if len(values) else "no images"
        standings.append(f"{name}: {standing}")
        marks += [
            svg.line([x.start, x.end], [base, base], FAINT, width=1),
            svg.bars(x(edges[filled]), x(edges[filled + 1]), tops, base, SET_STYLES[name][0], opacity=0.7),
            svg.text(0, base - 18, f"{name} ({len(values):,})", "start"),
            svg.text(0, base - 3, standing, "start"),
        ]
    bottom = len(sets) * _RIDGE_HEIGHT
    marks += [svg.x_axis(x, bottom, "distance (nats, log scale)"), _in_hand(x(distance), 2, bottom)]
    return svg.drawing(marks, bottom + 38, f"This distance among its class's. {'; '.join(standings)}.")


def along_rotation(curve: pd.DataFrame, angle: float) -> str:
    """Distance above confidence, for the table of `Probe.whole_rotation`. Failing angles are shaded."""
    top, bottom = 20, 184
    x = Scale(-180, 180, _LEFT, _RIGHT)
    positive = curve.distance[curve.distance > 0]
    low, high = (positive.min() / 1.2, positive.max() * 1.2) if len(positive) else (1, 10)
    distance, confidence = Scale(low, high, 100, top, log=True), Scale(0, 1, bottom, 128)
    failing, reach = curve.angle[curve.fails].to_numpy(), (curve.angle[1] - curve.angle[0]) / 2
    lefts, rights = x(failing - reach), x(failing + reach)
    marks = [
        svg.bars(lefts, rights, top, bottom, RED, opacity=0.13),
        svg.bars(lefts, rights, bottom - 4, bottom, RED),
        svg.y_axis(distance, _LEFT, "distance (nats, log scale)"),
        svg.y_axis(confidence, _LEFT, "confidence", ".0%"),
        svg.x_axis(x, bottom, "rotation (degrees)", [-180, -90, 0, 90, 180]),
        svg.line(x(curve.angle), distance(curve.distance), BLUE),
        svg.line(x(curve.angle), confidence(curve.confidence), GREEN),
        _in_hand(x(angle), top, bottom),
    ]
    description = f"Distance and confidence along the rotation. {len(failing)} of {len(curve)} angles fail."
    return svg.drawing(marks, bottom + 38, description)


def neuron_bins(bins: pd.DataFrame, activation: float) -> str:
    """The table of `ProfileModel.histogram`."""
    top, bottom = 20, 120
    filled = bins[bins["count"] > 0]
    shares = filled["count"] / filled["count"].sum()
    low, high = min(filled.left.min(), activation), max(filled.right.max(), activation)
    margin = (high - low) / 30 or 1
    x, y = Scale(low - margin, high + margin, _LEFT, _RIGHT), Scale(0, shares.max(), bottom, top)
    # A gap parts the bins. One that holds a single exact value has no width, so it is given some.
    inset = np.where(filled.left == filled.right, -3, 0.4)
    marks = [
        svg.bars(x(filled.left) + inset, x(filled.right) - inset, y(shares), bottom, SKY),
        svg.y_axis(y, _LEFT, "share of the class", ".1%" if shares.max() < 0.05 else ".0%"),
        svg.x_axis(x, bottom, "activation"),
        _in_hand(x(activation), top, bottom),
    ]
    return svg.drawing(marks, bottom + 38, f"A histogram, with this image's activation at {activation:.3g}.")


def _in_hand(x: float, top: float, bottom: float) -> str:
    return svg.line([x, x], [top, bottom], INK, dashed=True)
