"""The explorer: a panel for one changed test image, one for its neurons, and one for stored failures."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import ipywidgets as widgets
import numpy as np

from neuroprofile.changes.families import Change, change_text
from neuroprofile.changes.suite import Suite
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.display import listed, log_edges, short
from neuroprofile.explore import charts, ui
from neuroprofile.explore.probe import Probe, Reading

PAGE_SIZE = 12
_LISTED = 8  # neurons
_ROTATION_SECONDS = 0.1  # the whole rotation's part of the 200 ms that an update may take
_NO_RISK = "None in this run: stage 10_errors adds it."
_ANY = "any"  # not None, which a dropdown may take for no choice and show as blank
_COMPACT = {"indent": False, "layout": {"width": "auto"}}


class Explorer(widgets.VBox):
    """All the panels. Each is drawn once at the start, which also warms the network and numba up."""

    def __init__(self, title: str, probe: Probe, suites: Mapping[str, Suite], lacking: Sequence[str]) -> None:
        updates = ui.Updates()
        self.alert = updates.alert
        self.neurons = NeuronPanel(probe, updates)
        self.images = ImagePanel(probe, updates, self.neurons.show)
        self.failures = FailurePanel(probe, suites, lacking, updates)
        top = widgets.HTML(ui.card(ui.heading(title)))
        super().__init__([top, self.alert, self.images.widget, self.neurons.widget, self.failures.widget])


class ImagePanel:
    """One test image, the controls that change it, and its verdict. `on_reading` gets every new reading."""

    def __init__(self, probe: Probe, updates: ui.Updates, on_reading: Callable[[Reading], None]) -> None:
        self._probe, self._on_reading, self._titles = probe, on_reading, probe.dataset.titles
        # One axis for all classes, so that it stays put when the prediction changes.
        self._ridges = charts.DistanceAmong(probe.sets, log_edges(probe.distances.distance, 48))
        self._curves = charts.AlongRotation()
        self.rotation_step = probe.rotation_step_within(_ROTATION_SECONDS)
        self._whole_rotation = lru_cache(maxsize=1)(probe.whole_rotation)

        classes = [(self._titles[k], k) for k in np.unique(probe.testing.labels).tolist()]
        self.label = widgets.Dropdown(options=classes, **ui.labelled("Class"))
        self.image = widgets.Dropdown(**ui.labelled("Test image"))
        height, width = (max(1, side // 3) for side in probe.dataset.image_shape[:2])
        self.dials = {
            "rotate": ui.Dial("Rotation (°)", 0, -180, 180, 1),
            "shift_x": ui.Dial("Shift right", 0, -width, width, 0.5),
            "shift_y": ui.Dial("Shift down", 0, -height, height, 0.5),
            "scale_x": ui.Dial("Scale x", 1, 0.5, 1.5, 0.01),
            "scale_y": ui.Dial("Scale y", 1, 0.5, 1.5, 0.01),
        }
        self.reset = widgets.Button(description="Undo the changes")
        self.verdict, self.among = widgets.HTML(), widgets.HTML()
        title = f"The whole rotation, every {self.rotation_step}° (shaded: wrong)"
        along = widgets.HTML(ui.card(ui.heading(title)))
        drawn = ui.columns(widgets.VBox([self.among, self._ridges]), widgets.VBox([along, self._curves]))
        controls = widgets.VBox([self.label, self.image, *self.dials.values(), self.reset])
        self.widget = widgets.VBox([ui.columns(controls, self.verdict), drawn])

        updates.run(self._list_images)
        updates.on_change(self._list_images, self.label)
        updates.on_change(self._redraw, self.image, *(dial.box for dial in self.dials.values()))
        self.reset.on_click(lambda _: updates.run(self._undo))

    def _list_images(self) -> None:
        rows = np.flatnonzero(self._probe.testing.labels == self.label.value)
        self.image.options = list(zip(map(str, self._probe.testing.rows[rows]), rows.tolist(), strict=True))
        self.image.index = 0
        self._redraw()

    def _undo(self) -> None:
        for name, value in Change()._asdict().items():
            self.dials[name].box.value = value
        self._redraw()

    def _redraw(self) -> None:
        row, change = self.image.value, Change(**{name: dial.box.value for name, dial in self.dials.items()})
        reading = self._probe.read(row, change)
        curve = self._whole_rotation(row, change._replace(rotate=0.0), self.rotation_step)
        self.verdict.value = self._verdict(reading, change)
        self._show_among(reading)
        self._curves.show(curve, change.rotate)
        self._on_reading(reading)

    def _verdict(self, reading: Reading, change: Change) -> str:
        alt = f"An image of class {self._titles[reading.label]}, {change}"
        outcome = "right" if reading.prediction == reading.label else "wrong"
        flag = "flagged" if reading.p_value <= FALSE_ALARM_RATE else "not flagged"
        monitor = f"p = {reading.p_value:.3g}, {flag} at {FALSE_ALARM_RATE:.0%} false alarms"
        facts = {
            "Prediction": f"{self._titles[reading.prediction]} ({outcome})",
            "Confidence": f"{reading.confidence:.1%}",
            "Distance": "none" if reading.costs is None else f"{reading.distance:,.1f} nats",
            "Monitor": monitor if self._probe.monitor else self._probe.no_monitor,
            "Risk": f"{reading.risk:.1%} that it is wrong" if self._probe.errors else _NO_RISK,
        }
        return ui.card(ui.picture(reading.image, self._probe.dataset.values[:2], 160, alt), ui.facts(facts))

    def _show_among(self, reading: Reading) -> None:
        title = ui.heading(f"Among the images predicted as {self._titles[reading.prediction]}")
        if reading.costs is None:
            title += ui.lines("This class has no profile, so it has no distances.")
        else:
            self._ridges.show(self._probe.distances_of(reading.prediction), reading.distance)
        self.among.value = ui.card(title)
        self._ridges.layout.visibility = "hidden" if reading.costs is None else "visible"


class NeuronPanel:
    """The neurons behind a reading's scores, and the histogram of one. Empty until `show` is called."""

    def __init__(self, probe: Probe, updates: ui.Updates) -> None:
        self._probe, self._titles = probe, probe.dataset.titles
        self._refitted = lru_cache(maxsize=1)(probe.refitted)
        c = probe.profiles.c if probe.profiles else 1.0

        self.neuron = widgets.BoundedIntText(**ui.labelled("Neuron", "170px"))
        self.follow = widgets.Checkbox(True, description="Follow the costliest", **_COMPACT)
        self.c = ui.Dial("Bin width c", c, min(c, 0.05), max(c, 4), 0.05)
        self.responsible, self.histogram = widgets.HTML(), widgets.HTML()
        self._bins = charts.NeuronBins()
        controls = [widgets.HBox([self.neuron, self.follow]), *([self.c] if probe.fitted_on else [])]
        self.widget = ui.columns(self.responsible, widgets.VBox([*controls, self.histogram, self._bins]))

        updates.on_change(self._keep_neuron, self.neuron)
        updates.on_change(self._redraw_histogram, self.follow, self.c.box)

    def show(self, reading: Reading) -> None:
        self._reading, self.neuron.max = reading, len(reading.activations) - 1
        unseen = "The monitor never saw this class." if self._probe.monitor else self._probe.no_monitor
        lists = [
            _largest("Share of the distance", reading.costs, "{:.1f} nats", "This class has no profile."),
            _largest("Share of the novelty", reading.novelty_shares, "{:+.3f}", unseen),
        ]
        self.responsible.value = ui.card(ui.heading("The neurons responsible"), ui.side_by_side(lists, 160))
        self._redraw_histogram()

    def _keep_neuron(self) -> None:
        self.follow.value = False
        self._redraw_histogram()

    def _redraw_histogram(self) -> None:
        reading, k = self._reading, self._reading.prediction
        self._bins.layout.visibility = "hidden" if reading.costs is None else "visible"
        if reading.costs is None:
            self.histogram.value = ui.card(ui.heading(f"{self._titles[k]} has no histograms"))
            return
        if self.follow.value:
            self.neuron.value = int(reading.costs.argmax())
        neuron = self.neuron.value
        if self._probe.fitted_on:
            model = self._refitted(k, neuron, self.c.box.value)
            place, values = 0, reading.activations[[neuron]]
        else:
            assert self._probe.profiles, "a reading with costs has profiles"
            model, place, values = self._probe.profiles, neuron, reading.activations
        bins, cost = model.histogram(k, place), model.contributions([values], [k])[0, place]
        filling = f"{(bins['count'] == 0).sum():,} of {len(bins):,} bins are empty."
        if not (bins.right > bins.left).any():
            filling = "It never varied in this class."
        self._bins.show(bins, values[place])
        outside = ", for falling in no filled bin" if np.isclose(cost, -np.log(model.floor)) else ""
        title, text = f"Neuron {neuron} in {self._titles[k]}", f"This image pays {cost:.1f} nats{outside}."
        self.histogram.value = ui.card(ui.heading(title), ui.lines(f"{filling} {text}"))


def _largest(title: str, shares: np.ndarray | None, pattern: str, why_none: str) -> str:
    if shares is None:
        return ui.lines(title, why_none)
    neurons = np.argsort(-shares, kind="stable")[:_LISTED]
    return ui.lines(title) + ui.facts({f"neuron {n}": pattern.format(shares[n]) for n in neurons})


class FailurePanel:
    """A gallery of the suites' cases, with filters. `lacking` names the stages that would add more."""

    def __init__(
        self, probe: Probe, suites: Mapping[str, Suite], lacking: Sequence[str], updates: ui.Updates
    ) -> None:
        self._failures = probe.failures(suites)
        self._titles, self._value_range = probe.dataset.titles, probe.dataset.values[:2]

        classes = [(_ANY, _ANY), *((title, k) for k, title in enumerate(self._titles))]
        families = [(_ANY, _ANY), *((name, name) for name in self._failures.family.unique())]
        self.label = widgets.Dropdown(options=classes, **ui.labelled("True class", "230px"))
        self.family = widgets.Dropdown(options=families, **ui.labelled("Family", "230px"))
        self.unflagged = widgets.Checkbox(description="Not flagged", disabled=not probe.monitor, **_COMPACT)
        self.page = widgets.BoundedIntText(1, min=1, **ui.labelled("Page", "160px"))
        self.gallery = widgets.HTML()

        title = ui.heading("Stored failures")
        if lacking:
            title += ui.lines(f"This run lacks the failures that come from {listed(lacking)}.")
        filters = [self.label, self.family, self.unflagged, self.page]
        browser = [widgets.Box(filters, layout={"flex_flow": "row wrap"}), self.gallery] if suites else []
        self.widget = widgets.VBox([widgets.HTML(ui.card(title)), *browser])

        self._filter()
        updates.on_change(self._filter, self.label, self.family, self.unflagged)
        updates.on_change(self._redraw, self.page)

    def _filter(self) -> None:
        cases = self._failures
        for column, menu in (("label", self.label), ("family", self.family)):
            cases = cases if menu.value == _ANY else cases[cases[column] == menu.value]
        self.matches = cases[cases.p_value > FALSE_ALARM_RATE] if self.unflagged.value else cases
        self.page.value, self.page.max = 1, max(1, math.ceil(len(self.matches) / PAGE_SIZE))
        self._redraw()

    def _redraw(self) -> None:
        cases = self.matches.iloc[(self.page.value - 1) * PAGE_SIZE :].head(PAGE_SIZE)
        count = f"{len(self.matches):,} of {len(self._failures):,} failures match."
        tiles = ui.side_by_side([self._tile(case) for case in cases.itertuples()], 120)
        page = f"Page {self.page.value:,} of {self.page.max:,}."
        self.gallery.value = ui.card(ui.lines(f"{count} {page}"), tiles)

    def _tile(self, case: Any) -> str:
        label, prediction = (short(self._titles[k]) for k in (case.label, case.prediction))
        how = f"{case.family} {change_text(case)}"
        caption = [f"{label} → {prediction}", f"test image {case.source}", how]
        caption += [] if np.isnan(case.distance) else [f"{case.distance:,.0f} nats"]
        caption += [] if np.isnan(case.p_value) else [f"p = {case.p_value:.3g}"]
        picture = ui.picture(case.image, self._value_range, 84, f"{label}, taken for {prediction}")
        return f'{picture}<div style="font-size:11.5px">{ui.lines(*caption)}</div>'
