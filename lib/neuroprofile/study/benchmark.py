"""The benchmark of notebook 08: fitting, tuning and calibrating detectors, and comparing them on the same inputs.

Several baselines hold a copy of the training activations. The functions here therefore keep a detector, or the data
that it was fitted on, only for as long as it is needed, so that a notebook never has to free anything.
"""

import copy
import timeit
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, as_many_as_fit, sample_rows
from neuroprofile.changes.grid_search import Flagger
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, Calibration, Detector
from neuroprofile.detectors.monitor import (
    Monitor,
    further_layers,
    shared_scores,
    tuned_copies,
    without_layers,
    without_logits,
)
from neuroprofile.detectors.tuning import tuning_set
from neuroprofile.images.kind import Images
from neuroprofile.models.classifier import Classifier, with_layers
from neuroprofile.stats.detection import apfd, contest
from neuroprofile.study.baselines import Baseline, Fitter, baseline_fitters, sorted_by_class
from neuroprofile.study.baselines.base import NO_OPTIONS
from neuroprofile.study.benchmark_sets import MAIN_SETS, BenchmarkSets, negatives_of
from neuroprofile.trace import Trace, Traceable

TIMED_INPUTS = 2000  # that each detector scores against the clock; enough to outweigh the cost of a call
TIMED_IMAGES = 1000  # likewise for the network's forward pass
TIMED_PIXEL_VALUES = 2**22  # fewer images are timed if they would have more values than this


def with_layers_of(net: Classifier, trace: Trace) -> Classifier:
    """`net`, tracing also the earlier layers that `trace` has. A duplicate of the penultimate layer is left out."""
    return with_layers(net, further_layers(trace))


class FittedMonitors(NamedTuple):
    """The result of `fit_monitors`.

    Attributes:
        monitor: the whole monitor, not yet calibrated.
        ablations: by name, monitors that each lack one of its parts.
        fit_seconds: the time to fit and tune `monitor`.
        weights: a row for the "tuned" and for the "fixed" `weights`, with their `mean_auroc` on the validation sets,
            and whether they were `chosen`.
    """

    monitor: Monitor
    ablations: dict[str, Monitor]
    fit_seconds: float
    weights: pd.DataFrame


def fit_monitors(
    net: Traceable,
    train: Trace,
    labels: np.ndarray,
    design: Split,
    *,
    seed: int,
    validation: BenchmarkSets | None = None,
) -> FittedMonitors:
    """Fit a monitor on the training trace and tune it on the `design` images, together with three ablations.

    This is `Monitor.fit` followed by `Monitor.tune`. The ablations share the one fit and the traced tuning examples.

    Tuning can make the monitor worse on kinds of input that it did not learn from. If the fixed weights have a higher
    mean AUROC on the `validation` sets, the monitor and its ablations therefore stay untuned. Those sets must not be
    the ones that are reported on.
    """
    began = timeit.default_timer()
    examples = tuning_set(Images, design, seed)
    examples_trace = net.trace(examples.images)
    untuned = Monitor(seed=seed).fit(train, labels)
    no_logits = without_logits(untuned)
    no_layers = without_layers(untuned)
    tuned, tuned_no_logits = tuned_copies([untuned, no_logits], examples, examples_trace)

    tuned_auroc = fixed_auroc = np.nan
    if validation is not None:
        tuned_auroc, fixed_auroc = map(
            validation.mean_auroc, shared_scores([tuned, untuned], validation.trace)
        )
    tuning_hurts = fixed_auroc > tuned_auroc
    fit_seconds = timeit.default_timer() - began

    if tuning_hurts:
        monitor = copy.copy(untuned)
    else:
        monitor = tuned
        no_logits = tuned_no_logits
        no_layers.learn(examples, examples_trace)
    ablations = {"monitor_no_logits": no_logits, "monitor_no_layers": no_layers, "monitor_untuned": untuned}
    weights = pd.DataFrame(
        [("tuned", tuned_auroc, not tuning_hurts), ("fixed", fixed_auroc, tuning_hurts)],
        columns=["weights", "mean_auroc", "chosen"],
    )
    return FittedMonitors(monitor=monitor, ablations=ablations, fit_seconds=fit_seconds, weights=weights)


def tune(
    fitters: Iterable[Fitter],
    train: Trace,
    labels: np.ndarray,
    design: Trace,
    objective: Callable[[np.ndarray], float],
) -> dict[str, Baseline]:
    """Fit baselines, and keep for each name the options whose scores on `design` maximise `objective`.

    `train` and `labels` come from `sorted_by_class`. The customary options, which come first, win a tie. They
    also stay if the objective is NaN.
    """
    best: dict[str, Baseline] = {}
    best_values: dict[str, float] = {}
    for fit in fitters:
        fit_seconds = 0.0
        resumed = timeit.default_timer()
        for variant in fit(train, labels):
            fit_seconds += timeit.default_timer() - resumed  # the clock runs only inside the generator
            value = np.nan if variant.options == NO_OPTIONS else objective(variant.score(design))
            if variant.name not in best or value > best_values[variant.name]:
                best[variant.name] = replace(variant, fit_seconds=fit_seconds)
                best_values[variant.name] = -np.inf if np.isnan(value) else value
            resumed = timeit.default_timer()
    return best


class Benchmark:
    """Compares detectors on the same inputs. Each detector is calibrated in the same way as the monitor.

    Args:
        sets: the inputs to report on.
        held_out: the trace of unchanged inputs that set each detector's thresholds.
        min_class_size: a class with fewer held-out inputs gets the threshold of all classes together.
        keep: the names of the detectors to keep as `flaggers`. Any other is freed once it has scored.
        seed: chooses the inputs on which the detectors are timed.

    Attributes:
        scores: a row for each input of `sets`, and a column for each detector.
        flags: likewise, whether the detector flags the input at a false-positive rate of 5%.
        flaggers: for each detector in `keep`, a function from a trace to such flags, for `search_past`.
    """

    def __init__(
        self,
        sets: BenchmarkSets,
        held_out: Trace,
        *,
        min_class_size: int = 100,
        keep: Collection[str] = (),
        seed: int = 0,
    ) -> None:
        self.scores = pd.DataFrame(index=sets.inputs.index)
        self.flags = pd.DataFrame(index=sets.inputs.index)
        self.flaggers: dict[str, Flagger] = {}
        self._sets = sets
        self._held_out = held_out
        self._min_class_size = min_class_size
        self._keep = keep
        self._timed = sets.trace[sample_rows(np.arange(len(sets.trace)), TIMED_INPUTS, seed)]
        self._seconds_per_input: dict[str, float] = {}
        self._fits: list[tuple[str, str, float, float]] = []

    def add(self, detectors: Mapping[str, Detector]) -> None:
        """Calibrate, score and time these fitted detectors. Each has a method `score(trace)`."""
        # Baselines of one kind share their work on the latest trace, so all score a trace before the next.
        calibrations = {name: self._calibration(detector) for name, detector in detectors.items()}
        trace = self._sets.trace
        for name, detector in detectors.items():
            scores = detector.score(trace)
            self.scores[name] = scores
            self.flags[name] = calibrations[name].p_value(scores, trace.predictions) <= FALSE_ALARM_RATE
        for name, detector in detectors.items():
            self._seconds_per_input[name] = _scoring_seconds(detector, self._timed) / len(self._timed)
            if name in self._keep:
                self.flaggers[name] = _flagger(detector, calibrations[name])
            if isinstance(detector, Baseline):
                self._fits.append((name, detector.options, detector.fit_seconds, detector.stored_bytes / 1e6))

    def add_baselines(self, train: Trace, labels: np.ndarray, design: BenchmarkSets, *, fast: bool) -> None:
        """Fit the published baselines, tune each for its mean AUROC on `design`, and add them.

        `fast` leaves out the two surprise adequacy scores.
        """
        train, labels = sorted_by_class(train, labels)
        *others, neighbours = baseline_fitters(train.activations.shape[1], fast=fast)
        # The nearest neighbours take the most memory, so they are fitted after the others have been freed.
        for fitters in (others, [neighbours]):
            self.add(tune(fitters, train, labels, design.trace, design.mean_auroc))

    def tuning(self) -> pd.DataFrame:
        """A row for each baseline: the `options` that tuning chose, and its `fit_seconds` and `stored_mb`."""
        return pd.DataFrame(self._fits, columns=["baseline", "options", "fit_seconds", "stored_mb"])

    def flagged_shares(self, sets: Sequence[str]) -> pd.DataFrame:
        """The share of inputs that each detector (a column) flags in each of these sets (a row).

        A last row, "mean", averages those of `MAIN_SETS`.
        """
        shares = self.flags.groupby(self._sets.inputs["set"]).mean().reindex(sets)
        shares.loc["mean"] = shares.reindex(MAIN_SETS).mean()
        return shares

    def aurocs(
        self, sets: Sequence[str], *, reference: str, seed: int, detectors: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """A row for each detector and set, and for the set "mean", which averages those of `MAIN_SETS`.

        `auroc` is the detector's, and `difference` is the AUROC of the detector `reference` minus that. Both have
        95% intervals (`_low`, `_high`) from a bootstrap over source images. `n` counts the set's inputs.
        """
        return contest(
            self._sets.inputs.join(self.scores),
            detectors=list(self.scores) if detectors is None else detectors,
            negatives={name: negatives_of(name) for name in sets},
            mean_of=MAIN_SETS,
            reference=reference,
            seed=seed,
        )

    def apfd(self, detector: str, name: str) -> float:
        """The APFD of a detector that ranks the set `name`, as the faults, together with that set's negatives.

        For the set "mean", it is the mean over those of `MAIN_SETS` that have inputs.
        """
        if name == "mean":
            return float(pd.Series([self.apfd(detector, each) for each in MAIN_SETS]).mean())
        set_of_input = self._sets.inputs["set"]
        is_fault = set_of_input == name
        is_negative = set_of_input == negatives_of(name)
        if not (is_fault.any() and is_negative.any()):
            return np.nan
        is_ranked = is_fault | is_negative
        return apfd(self.scores.loc[is_ranked, detector], is_fault[is_ranked])

    def costs(self, net: Traceable, images: Array) -> pd.DataFrame:
        """A row for each detector: its time to score an input, over the time of `net` for one of `images`.

        Baselines also have their `fit_seconds` and `stored_mb`.
        """
        timed = images[: as_many_as_fit(images.shape[1:], TIMED_IMAGES, TIMED_PIXEL_VALUES)]
        forward_seconds = _best_of_two(lambda: net.trace(timed)) / len(timed)
        costs = pd.DataFrame({"scoring_over_forward": pd.Series(self._seconds_per_input) / forward_seconds})
        return costs.join(self.tuning().set_index("baseline").drop(columns="options"))

    def _calibration(self, detector: Detector) -> Calibration:
        held_out = self._held_out
        n_classes = held_out.logits.shape[1]
        return Calibration(detector.score(held_out), held_out.predictions, n_classes, self._min_class_size)


def _flagger(detector: Detector, calibration: Calibration) -> Flagger:
    return lambda trace: calibration.p_value(detector.score(trace), trace.predictions) <= FALSE_ALARM_RATE


def _scoring_seconds(detector: Detector, trace: Trace) -> float:
    # Slicing gives a new trace for each try, since a baseline remembers its work on the latest one.
    return _best_of_two(lambda: detector.score(trace[:]))


def _best_of_two(work: Callable[[], object]) -> float:
    """The seconds that `work` takes. The first try may include compiling."""
    return min(timeit.repeat(work, repeat=2, number=1))
