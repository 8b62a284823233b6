"""The neurons behind an image's scores, and one neuron's histogram under a changing bin width."""

from functools import lru_cache

import ipywidgets as widgets
import numpy as np

from neuroprofile.explore import charts, markup
from neuroprofile.explore.controls import Dial, Updates, columns, labelled, visibility
from neuroprofile.explore.probe import Probe, Reading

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
        self.responsible.value = markup.card(
            markup.heading("The neurons responsible"), markup.side_by_side(lists, 160)
        )
        self._redraw_histogram()

    def _keep_neuron(self) -> None:
        self.follow.value = False
        self._redraw_histogram()

    def _redraw_histogram(self) -> None:
        reading, k = self._reading, self._reading.prediction
        self._bins.layout.visibility = visibility(reading.costs is not None)
        if reading.costs is None:
            self.histogram.value = markup.card(markup.heading(f"{self._titles[k]} has no histograms"))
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
        self.histogram.value = markup.card(
            markup.heading(f"Neuron {neuron} in {self._titles[k]}"),
            markup.lines(f"{filling} This image pays {cost:.1f} nats{outside}."),
        )


def _largest(title: str, shares: np.ndarray | None, pattern: str, why_none: str) -> str:
    if shares is None:
        return markup.lines(title, why_none)
    neurons = np.argsort(-shares, kind="stable")[:_LISTED]
    return markup.lines(title) + markup.facts({f"neuron {n}": pattern.format(shares[n]) for n in neurons})
