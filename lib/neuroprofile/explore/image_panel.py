"""One test image, the controls that change it, and what the run makes of it."""

from collections.abc import Callable
from functools import lru_cache

import ipywidgets as widgets
import numpy as np

from neuroprofile.changes.geometric import Change
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.explore import charts, markup
from neuroprofile.explore.controls import Dial, Updates, columns, labelled, visibility
from neuroprofile.explore.probe import Probe, Reading
from neuroprofile.plots.distances import log_edges

# The whole rotation's part of the 200 ms that an update may take.
_ROTATION_SECONDS = 0.1
_NO_RISK = "None in this run: stage 10_errors adds it."


class ImagePanel:
    """`on_reading` is told of every new reading."""

    def __init__(self, probe: Probe, updates: Updates, on_reading: Callable[[Reading], None]) -> None:
        self._probe, self._on_reading, self._titles = probe, on_reading, probe.dataset.titles
        # One axis for all classes, so that it stays put when the prediction changes.
        self._ridges = charts.DistanceAmong(probe.sets, log_edges(probe.distances.distance, 48))
        self._curves = charts.AlongRotation()
        self.rotation_step = probe.rotation_step_within(_ROTATION_SECONDS)
        self._whole_rotation = lru_cache(maxsize=1)(probe.whole_rotation)

        classes = [(self._titles[k], k) for k in np.unique(probe.testing.labels).tolist()]
        self.label = widgets.Dropdown(options=classes, **labelled("Class"))
        self.image = widgets.Dropdown(**labelled("Test image"))
        height, width = (max(1, side // 3) for side in probe.dataset.image_shape[:2])
        self.dials = {
            "rotate": Dial("Rotation (°)", 0, -180, 180, 1),
            "shift_x": Dial("Shift right", 0, -width, width, 0.5),
            "shift_y": Dial("Shift down", 0, -height, height, 0.5),
            "scale_x": Dial("Scale x", 1, 0.5, 1.5, 0.01),
            "scale_y": Dial("Scale y", 1, 0.5, 1.5, 0.01),
        }
        self.reset = widgets.Button(description="Undo the changes")
        self.verdict, self.among = widgets.HTML(), widgets.HTML()
        along = widgets.HTML(
            markup.card(markup.heading(f"The whole rotation, every {self.rotation_step}° (shaded: wrong)"))
        )
        drawn = columns(widgets.VBox([self.among, self._ridges]), widgets.VBox([along, self._curves]))
        controls = widgets.VBox([self.label, self.image, *self.dials.values(), self.reset])
        self.widget = widgets.VBox([columns(controls, self.verdict), drawn])

        updates.run(self._list_images)
        updates.on_change(self._list_images, self.label)
        updates.on_change(self._redraw, self.image, *(dial.box for dial in self.dials.values()))
        updates.on_click(self._undo, self.reset)

    def _list_images(self) -> None:
        rows = self._probe.rows_of(self.label.value)
        self.image.options = list(zip(map(str, self._probe.testing.rows[rows]), rows.tolist(), strict=True))
        self.image.index = 0
        self._redraw()

    def _undo(self) -> None:
        for name, value in Change()._asdict().items():
            self.dials[name].box.value = value
        self._redraw()

    def _redraw(self) -> None:
        row, change = (
            self.image.value,
            Change(**{name: dial.value for name, dial in self.dials.items()}),
        )
        reading = self._probe.read(row, change)
        curve = self._whole_rotation(row, change._replace(rotate=0.0), self.rotation_step)
        self.verdict.value = self._verdict(reading, change)
        self._show_among(reading)
        self._curves.show(curve, change.rotate)
        self._on_reading(reading)

    def _verdict(self, reading: Reading, change: Change) -> str:
        alt = f"An image of class {self._titles[reading.label]}, {change}"
        outcome = "right" if reading.prediction == reading.label else "wrong"
        facts = {
            "Prediction": f"{self._titles[reading.prediction]} ({outcome})",
            "Confidence": f"{reading.confidence:.1%}",
            "Distance": "none" if reading.costs is None else f"{reading.distance:,.1f} nats",
            "Monitor": _flag(reading.p_value) if self._probe.monitor else self._probe.no_monitor,
            "Risk": f"{reading.risk:.1%} that it is wrong" if self._probe.errors else _NO_RISK,
        }
        return markup.card(
            markup.picture(reading.image, self._probe.dataset.values[:2], 160, alt), markup.facts(facts)
        )

    def _show_among(self, reading: Reading) -> None:
        title = markup.heading(f"Among the images predicted as {self._titles[reading.prediction]}")
        if reading.costs is None:
            title += markup.lines("This class has no profile, so it has no distances.")
        else:
            self._ridges.show(self._probe.distances_of(reading.prediction), reading.distance)
        self.among.value, self._ridges.layout.visibility = (
            markup.card(title),
            visibility(reading.costs is not None),
        )


def _flag(p_value: float) -> str:
    outcome = "flagged" if p_value <= FALSE_ALARM_RATE else "not flagged"
    return f"p = {p_value:.3g}, {outcome} at {FALSE_ALARM_RATE:.0%} false alarms"
