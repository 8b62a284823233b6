"""New images against a finished run or audit."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.changes.surroundings import scale_caution
from neuroprofile.checks import require_number
from neuroprofile.data.given import images_for
from neuroprofile.data.image_set import ImageSet
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.calibration import Calibration
from neuroprofile.detectors.distances import distance_of
from neuroprofile.detectors.errors.model import Tally
from neuroprofile.files import legible
from neuroprofile.models.preprocess import preprocess_of
from neuroprofile.run.cautions import monitor_caveats
from neuroprofile.run.folder import Run
from neuroprofile.run.manifest import AUDIT
from neuroprofile.trace import Trace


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
