"""New images against a finished run or audit."""

import math
import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.checks import require_number
from neuroprofile.data.dataset import ImageSet, file_names, scale_problem
from neuroprofile.data.loading import images_for
from neuroprofile.detectors.calibration import UNSEEN, Calibration
from neuroprofile.detectors.histograms import distance_of
from neuroprofile.detectors.monitor import Monitor
from neuroprofile.detectors.shift import Accuracy, Evidence
from neuroprofile.detectors.watch import LOGGED, Watch
from neuroprofile.display import listed
from neuroprofile.models.preprocess import preprocess_for_files
from neuroprofile.runs.folder import Run
from neuroprofile.runs.inputs import untested
from neuroprofile.runs.manifest import AUDIT
from neuroprofile.trace import Trace

MAX_ERROR = 0.02


class Scorer:
    """Reads the folder once. `model` is its network, or where to look for that instead."""

    def __init__(self, run: Run, model: Any = None) -> None:
        run.require("03_density")
        has, self._is_audit = run.manifest.has, run.manifest.kind == AUDIT
        self.dataset, self.net = run.dataset, run.classifier(layers=True, model=model)
        # By more than a file's own entry, so that a manifest which has lost that is refused.
        profiled = has("profiles.npz") or has("tables/real_distances.csv")
        monitored = has("monitor.npz") or (profiled if self._is_audit else run.manifest.stands("08_monitor"))
        self.profiles = run.profiles() if profiled else None
        self.monitor = run.monitor() if monitored else None
        self.errors = run.errors(self.net) if self._is_audit or run.manifest.stands("10_errors") else None
        remedy = "Repeat the audit" if self._is_audit else "Run its stage 10_errors"
        self._why_no_watch = f"{run.folder} lacks what a watch needs, which is new in version 0.2. {remedy}."
        self._checks_pixels = "pixels" not in (run.settings_of(run.manifest.kind.first).despite or ())
        self.tested: Any = run.array("data/test_labels")
        if classes := self._is_audit and run.facts("audit").get("classes"):  # after leaving some images out
            self.tested = [k for k, name in enumerate(self.dataset.class_names) if classes[name]["n"]]
        if self.profiles:
            test = run.table("real_distances").query("set == 'test'").dropna(subset="distance")
            distances, classes = test.distance.to_numpy(float), test.prediction.to_numpy(int)
            self._held_out = Calibration(distances, classes, self.dataset.n_classes, 0)

    def read(self, images: Any, false_alarm_rate: float, warn: Callable[[str], None]) -> ImageSet:
        """The images in the model's shape, if they are on its scale."""
        require_number("The false-alarm rate", false_alarm_rate, above=0, at_most=1)
        data = images_for(images, self.dataset.shape, preprocess_for_files(self.dataset))
        owner = "the test set" if self._is_audit else "the training set"
        if self._checks_pixels and (problem := scale_problem(data.images, self.dataset.values[:2], owner)):
            raise ValueError(problem)
        if unflaggable := cannot_flag(self.monitor, false_alarm_rate, self.dataset.titles):
            warn(unflaggable)
        return data

    def caveats(self) -> Iterator[str]:
        """What this folder cannot give, whatever the images."""
        if self.monitor:
            yield from filter(None, [pooled_classes(self.monitor, self.dataset.titles)])
        elif self._is_audit:
            yield "Only confidence and risk are given, because this audit had too few images of a class for the rest."
        else:
            yield "p_value, flagged and novelty are empty, because this run has no monitor. Run its stage 08_monitor."
        yield from untested(np.asarray(self.tested), self.dataset)
        if not self.errors:
            yield "risk is empty, because this run has no error model. Run its stage 10_errors."
        elif not self.can_watch:
            yield f"Nothing is marked as accepted. {self._why_no_watch}"
        elif self.errors.fallback_:
            yield self.errors.fallback_

    @property
    def can_watch(self) -> bool:
        return bool(self.errors and self.errors.baseline_.predictions.size)

    def watch(self, max_error: float, score: Callable[..., pd.DataFrame]) -> Watch:
        if not (self.errors and self.can_watch):
            raise ValueError(self._why_no_watch)
        self.errors.threshold(max_error=max_error)  # which warns if nothing can be accepted
        return Watch(
            self.errors.baseline_, max_error, np.isin(range(self.dataset.n_classes), self.tested), score
        )

    def batches(self, data: ImageSet, false_alarm_rate: float) -> Iterator[tuple[pd.DataFrame, Evidence]]:
        """For each batch, a row for each image, and what an estimate of accuracy needs."""
        images, signature = data.images, self.net.trace(data.images[:0]).signature
        for part in signature.batches(images.shape) if len(images) else [slice(0, 0)]:
            batch, rows = images[part], np.arange(part.start, part.stop)
            trace = self.net.trace(batch)
            evidence = Evidence(unknown := np.full(len(rows), np.nan), unknown, trace.predictions)
            if self.errors and len(rows):
                evidence = self.errors.weigh(batch, trace, part.start)[0]
            sources = rows if data.sources is None else np.array(file_names(data.sources, rows), object)
            table = self._table(sources, trace, evidence.risks, false_alarm_rate)
            yield (table.assign(unfamiliarity=evidence.unfamiliarity) if self.can_watch else table), evidence

    def _table(self, sources: np.ndarray, trace: Trace, risk: np.ndarray, rate: float) -> pd.DataFrame:
        predictions, nothing = trace.predictions, np.full(len(trace), np.nan)
        profiles, monitor = (self.profiles, self.monitor) if len(trace) else (None, None)
        distances = distance_of(profiles, trace) if profiles else nothing
        p_values, novelty = monitor.assess(trace) if monitor else (nothing, nothing)
        return pd.DataFrame({"source": sources, "prediction": predictions}).assign(
            class_name=np.array(self.dataset.class_names, object)[predictions],
            confidence=trace.probabilities.max(axis=1),
            distance=distances,
            percentile=self._held_out.percentile(distances, predictions) if profiles else nothing,
            p_value=pd.array(p_values, "Float64"),
            flagged=pd.array(p_values, "Float64") <= rate,
            risk=np.where(np.isin(predictions, self.tested), risk, np.nan),
            novelty=np.where(novelty < UNSEEN, novelty, np.nan),
        )


def score_images(
    scorer: Scorer, images: Any, rate: float, max_error: float | None, write: Callable, say: Callable
) -> Accuracy | None:
    """`neuroprofile score`: writes its table a batch at a time, and returns the accuracy of all the images.

    A watch judges them in one call, since a folder's order is not that of time. The rows wait on disk meanwhile.
    """
    watch = scorer.watch(max_error or MAX_ERROR, pd.DataFrame) if scorer.can_watch or max_error else None
    data = scorer.read(images, rate, lambda text: say(f"Warning: {text}"))
    for text in scorer.caveats():
        say(f"Warning: {text}")
    weighed, logged, unscored = [], [], 0
    with tempfile.TemporaryFile() as waiting:
        for table, evidence in scorer.batches(data, rate):
            weighed.append(evidence)
            logged.append(table.filter(LOGGED).copy())
            unscored += table.distance.isna().sum()
            pickle.dump(table, waiting)
        if watch:
            watch.add(pd.concat(logged))
        waiting.seek(0)
        for _ in weighed:
            table = pickle.load(waiting)
            write(table.assign(accepted=table.risk <= watch.status().threshold) if watch else table)
    if unscored and scorer.profiles:
        say(f"Warning: {unscored:,} images have no distance, because their predicted class has no profile.")
    if not scorer.errors:
        return None
    accuracy = (
        watch.status().accuracy if watch else scorer.errors.baseline_.accuracy(Evidence.joined(weighed))
    )
    estimate = "{:.1%} (95% interval {:.1%} to {:.1%}).".format(*accuracy)
    say(f"Estimated accuracy: {estimate if accuracy.high - accuracy.low < 1 else 'cannot tell.'}")
    if watch:
        alarm, _, threshold, accepted = watch.status()
        say(f"Accepted: {accepted:.1%}, at a risk up to {threshold:.3g}. Alarm: {alarm or 'none.'}")
    return accuracy


def pooled_classes(monitor: Monitor | None, titles: list[str]) -> str | None:
    """A warning, if some classes have no false-alarm guarantee of their own."""
    if not monitor or (held := monitor.calibration_) is None or not len(held.pooled_classes):
        return None
    return (
        f"There are under {held.min_class_size} calibration images for {_named(held.pooled_classes, titles)}. "
        "Their p-values come from all classes pooled, with no false-alarm guarantee for the class itself."
    )


def cannot_flag(monitor: Monitor | None, rate: float, titles: list[str]) -> str | None:
    """A warning, if some classes have too few calibration images for any p-value to be as low as `rate`."""
    if not monitor or (held := monitor.calibration_) is None:
        return None
    ranked_among = np.where(held.counts < held.min_class_size, held.counts.sum(), held.counts)
    if not len(classes := np.flatnonzero(1 / (ranked_among + 1) > rate)):
        return None
    needed = f"{_named(classes, titles)}: that takes {math.ceil(1 / rate) - 1:,} calibration images"
    return f"At a false-alarm rate of {rate:g}, nothing can be flagged for {needed}."


def _named(classes: np.ndarray, titles: list[str]) -> str:
    return "every class" if len(classes) == len(titles) else listed(titles[k] for k in classes)
