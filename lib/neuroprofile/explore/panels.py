"""The explorer and its three panels: a transformed test image, its neurons, and the stored failures.

Each panel builds its controls, asks a `Probe` for the numbers, and offers itself for display as `widget`.
"""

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

PAGE_SIZE = 12  # failures on one page of the gallery
_LISTED_NEURONS = 8  # in each list of the neurons that add most to a score
_DISTANCE_BINS = 48  # chosen by eye
_ROTATION_SECONDS = 0.1  # the rotation curve's part of the 200 ms that an update may take
_ANY = "any"  # the choice that turns a filter off; a dropdown would show None as blank
_COMPACT_CHECKBOX = {"indent": False, "layout": {"width": "auto"}}


class Explorer(widgets.VBox):
    """All the panels in one widget. Each is drawn once at the start, which also warms up the network and Numba.

    Args:
        title: The heading.
        probe: The network, its test images and its detectors.
        suites: The stored failures, by the name of their suite.
        missing_stages: The stages that would add more failures, if they were run.
    """

    def __init__(
        self, title: str, probe: Probe, suites: Mapping[str, Suite], missing_stages: Sequence[str]
    ) -> None:
        updates = ui.Updates()
        self.alert = updates.alert
        self.neurons = NeuronPanel(probe, updates)
        self.images = ImagePanel(probe, updates, on_reading=self.neurons.show)
        self.failures = FailurePanel(probe, suites, missing_stages, updates)
        heading = widgets.HTML(ui.card(ui.heading(title)))
        super().__init__([heading, self.alert, self.images.widget, self.neurons.widget, self.failures.widget])


class ImagePanel:
    """One test image, the controls that transform it, and what the network and the detectors make of it.

    `on_reading` is called with the results whenever the image or its transformation changes.
    """

    def __init__(self, probe: Probe, updates: ui.Updates, on_reading: Callable[[Reading], None]) -> None:
        self._probe = probe
        self._on_reading = on_reading
        self._titles = probe.dataset.titles
        self.rotation_step = probe.rotation_step_within(_ROTATION_SECONDS)
        # The curve stays the same while only the angle changes.
        self._whole_rotation = lru_cache(maxsize=1)(probe.whole_rotation)

        classes = [(self._titles[k], k) for k in np.unique(probe.testing.labels).tolist()]
        self.label = widgets.Dropdown(options=classes, **ui.labelled("Class"))
        self.image = widgets.Dropdown(**ui.labelled("Test image"))
        self.controls = _transformation_controls(probe.dataset.image_shape)
        self.reset = widgets.Button(description="Reset the image")
        self.verdict = widgets.HTML()
        inputs = widgets.VBox([self.label, self.image, *self.controls.values(), self.reset])

        # All classes share one axis, so that it stays put when the prediction changes.
        edges = log_edges(probe.distances.distance, _DISTANCE_BINS)
        self._histograms = charts.DistanceHistograms(probe.sets, edges)
        self._histograms_heading = widgets.HTML()
        self._curves = charts.RotationCurves()
        curves_title = f"All rotations in steps of {self.rotation_step}° (shaded: misclassified)"
        curves_heading = widgets.HTML(ui.card(ui.heading(curves_title)))
        chart_row = ui.columns(
            widgets.VBox([self._histograms_heading, self._histograms]),
            widgets.VBox([curves_heading, self._curves]),
        )
        self.widget = widgets.VBox([ui.columns(inputs, self.verdict), chart_row])

        updates.run(self._list_images)
        updates.on_change(self._list_images, self.label)
        updates.on_change(self._redraw, self.image, *(control.box for control in self.controls.values()))
        self.reset.on_click(lambda _: updates.run(self._undo))

    def _list_images(self) -> None:
        """Offer the test images of the chosen class, under their numbers in the original data, and show the first."""
        testing = self._probe.testing
        rows = np.flatnonzero(testing.labels == self.label.value).tolist()
        self.image.options = [(str(testing.rows[row]), row) for row in rows]
        self.image.index = 0
        self._redraw()

    def _undo(self) -> None:
        for name, default in Change()._asdict().items():
            self.controls[name].box.value = default
        self._redraw()

    def _redraw(self) -> None:
        """Score the chosen image under the chosen transformation, and show the results."""
        row = self.image.value
        change = Change(**{name: control.box.value for name, control in self.controls.items()})
        reading = self._probe.read(row, change)
        curve = self._whole_rotation(row, change._replace(rotate=0.0), self.rotation_step)
        self.verdict.value = self._verdict_html(reading, change)
        self._show_histograms(reading)
        self._curves.show(curve, change.rotate)
        self._on_reading(reading)

    def _verdict_html(self, reading: Reading, change: Change) -> str:
        """The transformed image, above a table of the prediction and each detector's score."""
        outcome = "correct" if reading.prediction == reading.label else "wrong"
        facts = {
            "Prediction": f"{self._titles[reading.prediction]} ({outcome})",
            "Confidence": f"{reading.confidence:.1%}",
            "Distance": "none",
            "Monitor": self._probe.no_monitor,
            "Risk": "This run has no error model. The stage 10_errors adds it.",
        }
        if reading.distance_shares is not None:
            facts["Distance"] = f"{reading.distance:,.1f} nats"
        if self._probe.monitor:
            flag = "flagged" if reading.p_value <= FALSE_ALARM_RATE else "not flagged"
            facts["Monitor"] = (
                f"p = {reading.p_value:.3g}, {flag} at a {FALSE_ALARM_RATE:.0%} false-positive rate"
            )
        if self._probe.errors:
            facts["Risk"] = f"{reading.risk:.1%} probability that the prediction is wrong"
        alt = f"An image of class {self._titles[reading.label]}, {change}"
        picture = ui.picture(reading.image, self._probe.dataset.values[:2], side=160, alt=alt)
        return ui.card(picture, ui.facts(facts))

    def _show_histograms(self, reading: Reading) -> None:
        """Set the image's distance among those of the other images with the same prediction."""
        heading = ui.heading(f"Distances of the images predicted as {self._titles[reading.prediction]}")
        if reading.distance_shares is None:
            heading += ui.lines("No histograms were fitted for this class, so it has no distances.")
            self._histograms.layout.visibility = "hidden"
        else:
            self._histograms.show(self._probe.distances_of(reading.prediction), reading.distance)
            self._histograms.layout.visibility = "visible"
        self._histograms_heading.value = ui.card(heading)


def _transformation_controls(image_shape: Sequence[int]) -> dict[str, ui.NumberSlider]:
    """A control for each field of `Change`. An image can be shifted by up to a third of its size."""
    max_down = max(1, image_shape[0] // 3)
    max_right = max(1, image_shape[1] // 3)
    return {
        "rotate": ui.NumberSlider("Rotation (°)", value=0, low=-180, high=180, step=1),
        "shift_x": ui.NumberSlider("Shift x (px)", value=0, low=-max_right, high=max_right, step=0.5),
        "shift_y": ui.NumberSlider("Shift y (px)", value=0, low=-max_down, high=max_down, step=0.5),
        "scale_x": ui.NumberSlider("Scale x", value=1, low=0.5, high=1.5, step=0.01),
        "scale_y": ui.NumberSlider("Scale y", value=1, low=0.5, high=1.5, step=0.01),
    }


class NeuronPanel:
    """The neurons that add most to an image's scores, and the histogram of one. It is empty until `show` is called."""

    def __init__(self, probe: Probe, updates: ui.Updates) -> None:
        self._probe = probe
        self._titles = probe.dataset.titles
        self._refitted = lru_cache(maxsize=1)(probe.refitted)

        self.neuron = widgets.BoundedIntText(**ui.labelled("Neuron", "170px"))
        self.follow = widgets.Checkbox(True, description="Follow the top neuron", **_COMPACT_CHECKBOX)
        c = probe.profiles.c if probe.profiles else 1.0
        self.bin_width = ui.NumberSlider("Bin width c", value=c, low=min(c, 0.05), high=max(c, 4), step=0.05)
        controls = [widgets.HBox([self.neuron, self.follow])]
        if probe.fitted_on:  # another bin width needs the training activations
            controls.append(self.bin_width)

        self.top_neurons = widgets.HTML()
        self.caption = widgets.HTML()
        self._histogram = charts.NeuronHistogram()
        self.widget = ui.columns(self.top_neurons, widgets.VBox([*controls, self.caption, self._histogram]))

        updates.on_change(self._keep_chosen_neuron, self.neuron)
        updates.on_change(self._redraw_histogram, self.follow, self.bin_width.box)

    def show(self, reading: Reading) -> None:
        """Show the neurons of a new image."""
        self._reading = reading
        self.neuron.max = len(reading.activations) - 1
        no_novelty = (
            "The monitor was not fitted on this class." if self._probe.monitor else self._probe.no_monitor
        )
        lists = [
            _top_neurons(
                "To the distance", reading.distance_shares, "{:.1f} nats", "This class has no histograms."
            ),
            _top_neurons("To the monitor's novelty", reading.novelty_shares, "{:+.3f}", no_novelty),
        ]
        self.top_neurons.value = ui.card(
            ui.heading("The neurons that contribute most"), ui.side_by_side(lists, min_width=190)
        )
        self._redraw_histogram()

    def _keep_chosen_neuron(self) -> None:
        self.follow.value = False
        self._redraw_histogram()

    def _redraw_histogram(self) -> None:
        """Draw the chosen neuron's histogram in the predicted class, and say what the neuron adds to the distance."""
        reading = self._reading
        prediction = reading.prediction
        if reading.distance_shares is None:
            self._histogram.layout.visibility = "hidden"
            self.caption.value = ui.card(ui.heading(f"{self._titles[prediction]} has no histograms"))
            return
        if self.follow.value:
            self.neuron.value = int(reading.distance_shares.argmax())
        neuron = self.neuron.value

        if self._probe.fitted_on:
            model = self._refitted(prediction, neuron, self.bin_width.box.value)
            activations = reading.activations[[neuron]]
            column = 0  # the refitted model has this one neuron only
        else:
            assert self._probe.profiles, "a reading with distance shares has profiles"
            model = self._probe.profiles
            activations = reading.activations
            column = neuron
        bins = model.histogram(prediction, column)
        self._histogram.show(bins, activations[column])
        self._histogram.layout.visibility = "visible"

        if (bins.right > bins.left).any():
            about_bins = f"{(bins['count'] == 0).sum():,} of {len(bins):,} bins are empty."
        else:
            about_bins = "This neuron is constant on the training images of this class."
        nats = model.contributions([activations], [prediction])[0, column]
        reason = (
            ", because its activation lies outside every filled bin"
            if np.isclose(nats, -np.log(model.floor))
            else ""
        )
        self.caption.value = ui.card(
            ui.heading(f"Neuron {neuron} in class {self._titles[prediction]}"),
            ui.lines(f"{about_bins} The neuron adds {nats:.1f} nats to this image's distance{reason}."),
        )


def _top_neurons(title: str, shares: np.ndarray | None, share_format: str, if_missing: str) -> str:
    """A titled list of the neurons with the largest shares of a score, or the text `if_missing` without shares."""
    if shares is None:
        return ui.lines(title, if_missing)
    neurons = np.argsort(-shares, kind="stable")[:_LISTED_NEURONS]
    rows = {f"neuron {neuron}": share_format.format(shares[neuron]) for neuron in neurons}
    return ui.lines(title) + ui.facts(rows)


class FailurePanel:
    """A gallery of the suites' failures, in pages. `matches` holds the cases that pass its filters."""

    def __init__(
        self, probe: Probe, suites: Mapping[str, Suite], missing_stages: Sequence[str], updates: ui.Updates
    ) -> None:
        self._failures = probe.failures(suites)
        self._titles = probe.dataset.titles
        self._value_range = probe.dataset.values[:2]

        classes = [(title, k) for k, title in enumerate(self._titles)]
        families = [(name, name) for name in self._failures.family.unique()]
        self.label = widgets.Dropdown(options=[(_ANY, _ANY), *classes], **ui.labelled("True class", "230px"))
        self.family = widgets.Dropdown(options=[(_ANY, _ANY), *families], **ui.labelled("Transform", "230px"))
        self.unflagged = widgets.Checkbox(
            description="Only those not flagged", disabled=not probe.monitor, **_COMPACT_CHECKBOX
        )
        self.page = widgets.BoundedIntText(1, min=1, **ui.labelled("Page", "160px"))
        self.gallery = widgets.HTML()

        heading = ui.heading("Misclassifications that the search found")
        if missing_stages:
            heading += ui.lines(f"This run lacks the failures that come from {listed(missing_stages)}.")
        parts = [widgets.HTML(ui.card(heading))]
        if suites:
            filters = [self.label, self.family, self.unflagged, self.page]
            parts += [widgets.Box(filters, layout={"flex_flow": "row wrap"}), self.gallery]
        self.widget = widgets.VBox(parts)

        self._filter()
        updates.on_change(self._filter, self.label, self.family, self.unflagged)
        updates.on_change(self._redraw, self.page)

    def _filter(self) -> None:
        """Apply the filters, and go back to the first page."""
        cases = self._failures
        if self.label.value != _ANY:
            cases = cases[cases.label == self.label.value]
        if self.family.value != _ANY:
            cases = cases[cases.family == self.family.value]
        if self.unflagged.value:
            cases = cases[cases.p_value > FALSE_ALARM_RATE]
        self.matches = cases
        self.page.value = 1
        self.page.max = max(1, math.ceil(len(cases) / PAGE_SIZE))
        self._redraw()

    def _redraw(self) -> None:
        """Show the chosen page of the matches."""
        start = (self.page.value - 1) * PAGE_SIZE
        cases = self.matches.iloc[start : start + PAGE_SIZE]
        tiles = [self._tile(case) for case in cases.itertuples()]
        summary = (
            f"{len(self.matches):,} of {len(self._failures):,} failures match. "
            f"Page {self.page.value:,} of {self.page.max:,}."
        )
        self.gallery.value = ui.card(ui.lines(summary), ui.side_by_side(tiles, min_width=120))

    def _tile(self, case: Any) -> str:
        """The image and the caption for one row of `Probe.failures`."""
        label = short(self._titles[case.label])
        prediction = short(self._titles[case.prediction])
        caption = [
            f"{label} → {prediction}",
            f"test image {case.source}",
            f"{case.family} {change_text(case)}",
        ]
        if not np.isnan(case.distance):
            caption.append(f"{case.distance:,.0f} nats")
        if not np.isnan(case.p_value):
            caption.append(f"p = {case.p_value:.3g}")
        picture = ui.picture(
            case.image, self._value_range, side=84, alt=f"{label}, predicted as {prediction}"
        )
        return f'{picture}<div style="font-size:11.5px">{ui.lines(*caption)}</div>'
