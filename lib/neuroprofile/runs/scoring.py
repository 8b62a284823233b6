"""New images against a finished run or audit."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neuroprofile.checks import require_number
from neuroprofile.data.dataset import ImageSet, scale_caution
from neuroprofile.data.loading import images_for
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, UNSEEN, Calibration
from neuroprofile.detectors.error_model import Tally
from neuroprofile.detectors.histograms import distance_of
from neuroprofile.display import listed
from neuroprofile.files import legible
from neuroprofile.models.preprocess import preprocess_of
from neuroprofile.runs.folder import Run
from neuroprofile.runs.manifest import AUDIT
from neuroprofile.trace import Trace

if TYPE_CHECKING:
    from neuroprofile.detectors.monitor import Monitor


class Scorer:
    """Reads the folder once. `model` is where to look for the network instead."""

    def __init__(self, run: Run, model: Any = None) -> None:
        manifest, self._is_audit = run.manifest, run.manifest.kind == AUDIT
        self.dataset, self.net = run.dataset, run.classifier(layers=True, model=model)
        # By more than a file's own entry, so that a manifest which has lost that is refused.
        profiled = (
            not self._is_audit or manifest.has("profiles.npz") or manifest.has("tables/real_distances.csv")
        )
        monitored = (
            profiled or manifest.has("monitor.npz") if self._is_audit else manifest.stands("08_monitor")
        )
        self.profiles = run.profiles() if profiled else None
        self.monitor = run.monitor() if monitored else None
        self.errors = run.errors(self.net) if self._is_audit or manifest.stands("10_errors") else None
        if self.profiles:
            test = run.table("real_distances").query("set == 'test'").dropna(subset="distance")
            distances, classes = test.distance.to_numpy(float), test.prediction.to_numpy(int)
            self._held_out = Calibration(distances, classes, self.dataset.n_classes, 0)

    def inputs(self, images: Any) -> ImageSet:
        return images_for(images, self.dataset.shape, preprocess_of(self.dataset))

    def scale_caution(self, data: ImageSet) -> str | None:
        return scale_caution(
            data.images, self.dataset.values[:2], f"the {'test' if self._is_audit else 'training'} set"
        )

    def cautions(self, false_alarm_rate: float) -> Iterator[str]:
        if self.monitor:
            yield from monitor_caveats(self.monitor, false_alarm_rate, self.dataset.titles)
        elif self._is_audit:
            yield "Only confidence and risk are given, because this audit had too few images of a class for the rest."
        else:
            yield "p_value, flagged and novelty are empty, because this run has no monitor. Run its stage 08_monitor."
        if not self.errors:
            yield "risk is empty, because this run has no error model. Run its stage 10_errors."
        elif self.errors.fallback_:
            yield self.errors.fallback_

    def tally(self) -> Tally | None:
        return Tally(self.errors) if self.errors else None

    def tables(self, data: ImageSet, false_alarm_rate: float, tally: Tally | None) -> Iterator[pd.DataFrame]:
        """A row for each image, a batch at a time."""
        images, empty = data.images, self.net.trace(data.images[:0])
        sources = (
            np.arange(len(images))
            if data.sources is None
            else np.array([*map(legible, data.sources)], object)
        )
        for part in empty.signature.batches(images.shape) if len(images) else [slice(0, 0)]:
            batch = images[part]
            trace = self.net.trace(batch)
            table = self._answers(trace, false_alarm_rate)
            table.insert(0, "source", sources[part])
            table.insert(
                len(table.columns) - 1, "risk", tally.risk(batch, trace) if tally and len(batch) else np.nan
            )
            yield table

    def _answers(self, trace: Trace, false_alarm_rate: float) -> pd.DataFrame:
        predictions, nothing = trace.predictions, np.full(len(trace), np.nan)
        profiles, monitor = (self.profiles, self.monitor) if len(trace) else (None, None)
        distances = distance_of(profiles, trace) if profiles else nothing
        p_values = pd.Series(monitor.p_value(trace) if monitor else nothing, dtype="Float64")
        novelty = monitor.parts(trace)[0] if monitor else nothing
        return pd.DataFrame(
            {
                "prediction": predictions,
                "class_name": np.array(self.dataset.class_names, object)[predictions],
                "confidence": trace.probabilities.max(axis=1),
                "distance": distances,
                "percentile": self._held_out.percentile(distances, predictions) if profiles else nothing,
                "p_value": p_values,
                "flagged": p_values <= false_alarm_rate,
                "novelty": np.where(novelty < UNSEEN, novelty, np.nan),
            }
        )


def score_images(
    run: Run, path: Path, *, false_alarm_rate: float, say: Callable[[str], None], model: str | None = None
) -> Iterator[pd.DataFrame]:
    """`neuroprofile score`. All but the pictures themselves is checked before the first batch."""
    require_number("--false-alarm-rate", false_alarm_rate, above=0, at_most=1)
    run.require("03_density")
    data = images_for(path, run.dataset.shape, preprocess_of(run.dataset))
    scorer = Scorer(run, model)
    for caution in filter(None, [scorer.scale_caution(data), *scorer.cautions(false_alarm_rate)]):
        say(f"Warning: {caution}")
    tally, unscored = scorer.tally(), 0
    for table in scorer.tables(data, false_alarm_rate, tally):
        unscored += table.distance.isna().sum()
        yield table
    if unscored and scorer.profiles:
        say(f"Warning: {unscored:,} images have no distance, because their predicted class has no profile.")
    if tally:
        value, low, high = tally.accuracy()
        say(f"Estimated accuracy: {value:.1%} (95% interval {low:.1%} to {high:.1%}).")


def about(name: str, result: Any, run: Run) -> Iterator[str]:
    """The warnings that follow from a result that a notebook saves under this name."""
    if name == "profiles":
        if missing := [title for k, title in enumerate(run.dataset.titles) if k not in result.classes_]:
            yield (
                f"No training image counts for {listed(missing)}, so there is no profile to score by. Images "
                "predicted as such a class stay in distances.csv without a distance."
            )
    elif name == "distances" and hasattr(result, "distance"):  # a figure has this name too
        if unscored := result.distance.isna().sum():
            yield f"{unscored:,} images are unscored, because their predicted class has no profile."
    elif name == "monitor":
        yield from monitor_caveats(result, FALSE_ALARM_RATE, run.dataset.titles)
    elif name == "errors" and result.fallback_:
        yield result.fallback_
    elif name == "tuning" and "mahalanobis" not in set(result.baseline):
        yield "This layer is too wide for the baselines that need a covariance. A narrower --layer brings them in."


def monitor_caveats(monitor: "Monitor", rate: float, titles: list[str]) -> Iterator[str]:
    if (held := monitor.calibration_) is None:
        return

    if len(held.pooled_classes):
        yield (
            f"There are under {held.min_class_size} calibration images for {_named(held.pooled_classes, titles)}. "
            "Their p-values come from all classes pooled, with no false-alarm guarantee for the class itself."
        )
    yield from deafness(monitor, rate, titles)


def deafness(monitor: "Monitor", rate: float, titles: list[str]) -> Iterator[str]:
    if (held := monitor.calibration_) is None:
        return
    ranked_among = np.where(held.counts < held.min_class_size, held.counts.sum(), held.counts)
    if len(deaf := np.flatnonzero(1 / (ranked_among + 1) > rate)):
        yield (
            f"At a false-alarm rate of {rate:g}, nothing can be flagged for {_named(deaf, titles)}: that takes "
            f"{math.ceil(1 / rate) - 1:,} calibration images."
        )


def _named(classes: np.ndarray, titles: list[str]) -> str:
    return "every class" if len(classes) == len(titles) else listed(titles[k] for k in classes)
