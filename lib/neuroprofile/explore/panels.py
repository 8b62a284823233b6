"""One test image, the controls that change it, and what the run makes of it."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import ipywidgets as widgets
import numpy as np

from neuroprofile.changes.families import change_text
from neuroprofile.changes.geometric import Change
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.display import listed, log_edges, short
from neuroprofile.explore import charts
from neuroprofile.explore.probe import SUITE_STAGES, Probe, Reading, matching, stored_failures
from neuroprofile.explore.widgets import (
    Dial,
    Updates,
    card,
    columns,
    facts,
    heading,
    labelled,
    lines,
    picture,
    side_by_side,
    visibility,
)
from neuroprofile.runs.folder import Run
from neuroprofile.runs.manifest import RUN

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
            card(heading(f"The whole rotation, every {self.rotation_step}° (shaded: wrong)"))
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
        return card(picture(reading.image, self._probe.dataset.values[:2], 160, alt), facts(facts))

    def _show_among(self, reading: Reading) -> None:
        title = heading(f"Among the images predicted as {self._titles[reading.prediction]}")
        if reading.costs is None:
            title += lines("This class has no profile, so it has no distances.")
        else:
            self._ridges.show(self._probe.distances_of(reading.prediction), reading.distance)
        self.among.value, self._ridges.layout.visibility = (
            card(title),
            visibility(reading.costs is not None),
        )


def _flag(p_value: float) -> str:
    outcome = "flagged" if p_value <= FALSE_ALARM_RATE else "not flagged"
    return f"p = {p_value:.3g}, {outcome} at {FALSE_ALARM_RATE:.0%} false alarms"


_LISTED = 8


class NeuronPanel:
    """Empty until `show` gives it a reading."""

    def __init__(self, probe: Probe, updates: Updates) -> None:
        self._probe, self._titles = probe, probe.dataset.titles
        self._refitted = lru_cache(maxsize=1)(probe.refitted)
        c, last_neuron = probe.profiles.c if probe.profiles else 1.0, probe.n_neurons - 1
        if probe.profiles and probe.can_refit:
            # Compiles now, not at some later move of a slider.
            probe.refitted(probe.profiles.classes_[0], 0, c)

        self.neuron = widgets.BoundedIntText(max=last_neuron, **labelled("Neuron", "170px"))
        self.follow = widgets.Checkbox(
            True, description="Follow the costliest", indent=False, layout={"width": "auto"}
        )
        self.c = Dial("Bin width c", c, min(c, 0.05), max(c, 4), 0.05)
        self.responsible, self.histogram = widgets.HTML(), widgets.HTML()
        self._bins = charts.NeuronBins()
        one_neuron = widgets.VBox(
            [
                widgets.HBox([self.neuron, self.follow]),
                *[self.c] * probe.can_refit,
                self.histogram,
                self._bins,
            ]
        )
        self.widget = columns(self.responsible, one_neuron)

        updates.on_change(self._keep_neuron, self.neuron)
        updates.on_change(self._redraw_histogram, self.follow, self.c.box)

    def show(self, reading: Reading) -> None:
        self._reading = reading
        unseen = "The monitor never saw this class." if self._probe.monitor else self._probe.no_monitor
        lists = [
            _largest("Share of the distance", reading.costs, "{:.1f} nats", "This class has no profile."),
            _largest("Share of the novelty", reading.novelty_shares, "{:+.3f}", unseen),
        ]
        self.responsible.value = card(heading("The neurons responsible"), side_by_side(lists, 160))
        self._redraw_histogram()

    def _keep_neuron(self) -> None:
        self.follow.value = False
        self._redraw_histogram()

    def _redraw_histogram(self) -> None:
        reading, k = self._reading, self._reading.prediction
        self._bins.layout.visibility = visibility(reading.costs is not None)
        if reading.costs is None:
            self.histogram.value = card(heading(f"{self._titles[k]} has no histograms"))
            return
        if self.follow.value:
            self.neuron.value = int(reading.costs.argmax())
        neuron = self.neuron.value
        if self._probe.can_refit:
            model, place, values = self._refitted(k, neuron, self.c.value), 0, reading.activations[[neuron]]
        else:
            assert self._probe.profiles, "a reading with costs has profiles"
            model, place, values = self._probe.profiles, neuron, reading.activations
        bins, cost = model.histogram(k, place), model.contributions([values], [k])[0, place]
        filling = (
            f"{(bins['count'] == 0).sum():,} of {len(bins):,} bins are empty."
            if (bins.right > bins.left).any()
            else "It never varied in this class."
        )
        self._bins.show(bins, values[place])
        outside = ", for falling in no filled bin" if np.isclose(cost, -np.log(model.floor)) else ""
        self.histogram.value = card(
            heading(f"Neuron {neuron} in {self._titles[k]}"),
            lines(f"{filling} This image pays {cost:.1f} nats{outside}."),
        )


def _largest(title: str, shares: np.ndarray | None, pattern: str, why_none: str) -> str:
    if shares is None:
        return lines(title, why_none)
    neurons = np.argsort(-shares, kind="stable")[:_LISTED]
    return lines(title) + facts({f"neuron {n}": pattern.format(shares[n]) for n in neurons})


PAGE_SIZE = 12
_ANY = "any"  # not None, which a dropdown may take for no choice and show as blank


class FailurePanel:
    def __init__(self, run: Run, probe: Probe, updates: Updates) -> None:
        self._failures = stored_failures(run, probe)
        self._titles, self._value_range = probe.dataset.titles, probe.dataset.values[:2]

        classes = [(_ANY, _ANY), *((title, k) for k, title in enumerate(self._titles))]
        families = [(_ANY, _ANY), *((name, name) for name in self._failures.family.unique())]
        self.label = widgets.Dropdown(options=classes, **labelled("True class", "230px"))
        self.family = widgets.Dropdown(options=families, **labelled("Family", "230px"))
        self.unflagged = widgets.Checkbox(
            description="Not flagged", indent=False, disabled=not probe.monitor, layout={"width": "auto"}
        )
        self.page = widgets.BoundedIntText(1, min=1, **labelled("Page", "160px"))
        self.gallery = widgets.HTML()

        title = heading("Stored failures")
        stages = SUITE_STAGES.values() if run.manifest.kind == RUN else ()
        if missing := [stage for stage in stages if not run.manifest.stands(stage)]:
            title += lines(f"This run lacks the failures that come from {listed(missing)}.")
        filters = widgets.Box(
            [self.label, self.family, self.unflagged, self.page], layout={"flex_flow": "row wrap"}
        )
        browser = [filters, self.gallery] if len(missing) < len(SUITE_STAGES) else []
        self.widget = widgets.VBox([widgets.HTML(card(title)), *browser])

        self._filter()
        updates.on_change(self._filter, self.label, self.family, self.unflagged)
        updates.on_change(self._redraw, self.page)

    def _filter(self) -> None:
        label, family = (None if menu.value == _ANY else menu.value for menu in (self.label, self.family))
        self._matches = matching(self._failures, label=label, family=family, unflagged=self.unflagged.value)
        self.page.value, self.page.max = 1, max(1, math.ceil(len(self._matches) / PAGE_SIZE))
        self._redraw()

    def _redraw(self) -> None:
        cases = self._matches.iloc[(self.page.value - 1) * PAGE_SIZE :].head(PAGE_SIZE)
        count = f"{len(self._matches):,} of {len(self._failures):,} failures match."
        self.gallery.value = card(
            lines(f"{count} Page {self.page.value:,} of {self.page.max:,}."),
            side_by_side([self._tile(case) for case in cases.itertuples()], 120),
        )

    def _tile(self, case: Any) -> str:
        label, prediction = (short(self._titles[k]) for k in (case.label, case.prediction))
        caption = [
            f"{label} → {prediction}",
            f"test image {case.source}",
            f"{case.family} {change_text(case)}",
            *([] if np.isnan(case.distance) else [f"{case.distance:,.0f} nats"]),
            *([] if np.isnan(case.p_value) else [f"p = {case.p_value:.3g}"]),
        ]
        picture = picture(case.image, self._value_range, 84, f"{label}, taken for {prediction}")
        return f'{picture}<div style="font-size:11.5px">{lines(*caption)}</div>'


class Explorer(widgets.VBox):
    """Every panel is drawn once at the start, which also warms TensorFlow and numba up."""

    def __init__(self, run: Run) -> None:
        probe, updates = Probe(run), Updates()
        self.alert = updates.alert
        self.neurons = NeuronPanel(probe, updates)
        self.images = ImagePanel(probe, updates, self.neurons.show)
        self.failures = FailurePanel(run, probe, updates)
        title = widgets.HTML(card(heading(f"{run.dataset.name}, in {run.folder}")))
        super().__init__([title, self.alert, self.images.widget, self.neurons.widget, self.failures.widget])
