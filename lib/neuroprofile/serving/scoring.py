"""Scoring new images with the model and the detectors of a finished audit or run."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import require_finite
from neuroprofile.changes.kinds import kind_for
from neuroprofile.checks import missed_limits, require_number
from neuroprofile.data.dataset import file_names
from neuroprofile.data.input_set import FileList, InputSet
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, UNSEEN, Calibration
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.detectors.held_out import RiskScores
from neuroprofile.detectors.histograms import distance_of
from neuroprofile.detectors.monitor import Monitor
from neuroprofile.display import listed
from neuroprofile.serving.folder import ModelFolder
from neuroprofile.serving.one_row import OneRow
from neuroprofile.serving.watch.thresholds import Thresholds

MAX_ERROR = 0.02  # the default limit on the error rate among accepted predictions
Scored = tuple[pd.DataFrame, RiskScores]  # a table, and the scores from which accuracy is estimated


class Scorer:
    """The model and the detectors of a folder, read once and kept in memory. Any thread may score with it.

    Args:
        run: the folder of a finished audit or run.
        model: the folder's network, or where to look for it, if the folder cannot find it.

    Attributes:
        profiles, monitor, errors: the paper's histograms, the monitor and the error model. Each may be None.
        tested: (classes,), whether each class had a test image. Predictions of the others get no risk.
        settings: those that the folder was made with. New tables are read by them.
    """

    def __init__(self, run: ModelFolder, model: Any = None) -> None:
        detectors = run.require_scorable().detectors()
        self.dataset = run.dataset
        self.net = run.classifier(layers=True, model=model)
        self.kind = kind_for(self.net)
        self.profiles = run.profiles() if detectors.profiles else None
        self.monitor = run.monitor() if detectors.monitor else None
        self.errors = run.errors(self.net) if detectors.error_model else None
        self.tested = run.tested_classes()

        self._wording = run.wording
        cause = "it was made before version 0.2" if self.errors else "it has no error model"
        self._why_no_watch = (
            f"{run.folder} lacks what a watch needs, because {cause}. {run.wording.gain_watch}."
        )
        self.settings = dict(run.source_record["settings"])
        overruled = self.settings.get("despite") or ()
        self._scale_of = None if "pixels" in overruled else run.wording.scale_source
        self._cannot_flag = lru_cache(
            partial(cannot_flag, self.monitor, titles=self.dataset.titles, noun=self.kind.noun)
        )
        self._class_names = pd.Series(self.dataset.class_names).array
        self._locks: dict[int, Lock] = {}
        self._one_row: dict[int, OneRow] = {}  # by predicted class, for inputs that have no file
        if self.errors:  # which spares a call that a user's own model may not take
            self._signature = self.errors.fitted_.encoder.signature
        else:
            self._signature = self.net.trace(np.empty((0, *self.dataset.shape))).signature
        self._preprocess = self.net.preprocess.for_further_inputs(self.dataset.values)
        if self.profiles:
            test = run.table("real_distances").query("set == 'test'").dropna(subset="distance")
            self._test_distances = Calibration(
                scores=test.distance.to_numpy(float),
                classes=test.prediction.to_numpy(int),
                n_classes=self.dataset.n_classes,
                min_class_size=0,
            )

    def read(self, images: Any, false_alarm_rate: float, warn: Callable[[str], None]) -> InputSet:
        """Anything that `Audit.score` takes, as images in the model's shape.

        Pixels on another scale than the folder's are refused. `warn` is called if some class has too few
        calibration images to be flagged at `false_alarm_rate`.
        """
        require_number("The false-alarm rate", false_alarm_rate, above=0, at_most=1)
        data = self._read(images, scale_of=self._scale_of)
        if warning := self._cannot_flag(float(false_alarm_rate)):
            warn(warning)
        return data

    def read_files(self, folder: Path, files: list[str]) -> tuple[InputSet | None, list[str]]:
        """Read inputs' files into memory. Returns those that can be read, and why each of the others cannot."""
        with suppress(ValueError, OSError):
            return self._read(FileList(folder, files)), []
        readable = []
        faults = []
        for name in files:
            try:
                self._read(FileList(folder, [name]))
                readable.append(name)
            except (ValueError, OSError) as error:
                faults.append(str(error))
        return (self._read(FileList(folder, readable)) if readable else None), faults

    def _read(self, given: Any, scale_of: str | None = None) -> InputSet:
        return self.kind.read_new(given, self.dataset, self._preprocess, self.settings, scale_of=scale_of)

    def caveats(self) -> Iterator[str]:
        """Warnings about what this folder cannot give, whatever the images."""
        if not self.monitor:
            yield self._wording.no_monitor
        elif warning := pooled_classes(self.monitor, self.dataset.titles, self.kind.noun):
            yield warning
        if not self.tested.all():
            names = self._class_names[~self.tested]
            yield (
                f"The test set lacked {len(names):,} of the {len(self.tested):,} classes: {listed(map(repr, names))}. "
                "The measured error rates and thresholds do not apply to predictions of such a class."
            )
        if not self.errors:
            yield self._wording.no_error_model
        elif not self.can_watch:
            yield f"Nothing is marked as accepted. {self._why_no_watch}"
        elif self.errors.fallback_:
            yield self.errors.fallback_

    @property
    def can_watch(self) -> bool:
        """A watch needs the predictions on the held-out images, which an error model of release 0.1 lacks."""
        return bool(self.errors and self.errors.held_out_.has_predictions)

    def watchable(self) -> ErrorModel:
        """The error model, or a refusal if it cannot serve a watch."""
        if not (self.errors and self.can_watch):
            raise ValueError(self._why_no_watch)
        return self.errors

    def thresholds(self, max_error: float, max_missed: object = None) -> Thresholds:
        """Those of a watch with these targets. It warns if none can be certified."""
        errors = self.watchable()
        limits = missed_limits(max_missed, self.dataset.class_names)
        errors.threshold(max_error=max_error, max_missed=limits, class_names=self.dataset.class_names)
        return Thresholds(errors.held_out_, float(max_error), limits)

    def parts(self, n: int) -> list[slice]:
        """The batches in which `n` images are scored, here or on workers. No images make one empty batch."""
        return list(self._signature.batches((n, *self.dataset.shape))) or [slice(0, 0)]

    def table(
        self, images: Any, sources: Sequence[str] | None = None, rate: float = FALSE_ALARM_RATE
    ) -> pd.DataFrame:
        """A row of scores for each image. `sources` are their files, and `rate` is the false-alarm rate."""
        tables = [self.scored(images[part], sources, part, rate)[0] for part in self.parts(len(images))]
        return tables[0] if len(tables) == 1 else pd.concat(tables, ignore_index=True)

    def scored(self, batch: np.ndarray, sources: Sequence[str] | None, part: slice, rate: float) -> Scored:
        """Score one batch, which is that `part` of a set whose files are `sources`.

        A column is empty if the folder lacks its detector.
        """
        require_finite(batch, "The inputs", part.start)
        distances, percentiles, p_values, novelty = np.full((4, len(batch)), np.nan)
        with self._network_lock():
            if self.errors and len(batch):
                scores, mean_logits, trace = self.errors.score_batch(batch, first_row=part.start)
            else:
                trace = self.net.trace(batch)
                mean_logits = None
                risks, unfamiliarity = np.full((2, len(batch)), np.nan)
                scores = RiskScores(risks, unfamiliarity, trace.predictions)
        predictions = scores.predictions
        if self.profiles and len(batch):
            distances = distance_of(self.profiles, trace)
            percentiles = self._test_distances.percentile(distances, predictions)
        if self.monitor and len(batch):
            p_values, novelty = self.monitor.assess(trace, mean_logits)

        rows = np.arange(part.start, part.stop)
        columns = {
            "source": rows if sources is None else np.array(file_names(sources, rows), object),
            "prediction": predictions,
            "class_name": self._names_of(predictions),
            "confidence": trace.probabilities.max(axis=1),
            "distance": distances,
            "percentile": percentiles,
            "p_value": pd.arrays.FloatingArray(p_values, np.isnan(p_values)),
            "flagged": pd.arrays.BooleanArray(p_values <= rate, np.isnan(p_values)),
            "risk": np.where(self.tested[predictions], scores.risks, np.nan),
            "novelty": np.where(novelty < UNSEEN, novelty, np.nan),
        }
        if self.can_watch:
            columns["unfamiliarity"] = scores.unfamiliarity
        if len(batch) != 1 or sources is not None:
            return _data_frame(columns), scores
        label = int(predictions[0])
        if label not in self._one_row:
            self._one_row[label] = OneRow(_data_frame(columns))
        return self._one_row[label].table(columns), scores

    def _network_lock(self) -> AbstractContextManager[Any]:
        """Makes threads call the network one at a time, if its framework needs that.

        It costs little, since a framework spreads one call over the cores. Each process has its own lock, because
        a fork could copy one while it is held.
        """
        if self.net.backend.is_thread_safe:
            return nullcontext()
        return self._locks.setdefault(os.getpid(), Lock())

    def _names_of(self, predictions: np.ndarray) -> Any:
        """The class name of each prediction, as a pandas array."""
        if len(predictions) == 1:  # a slice of such an array is many times quicker than an index
            label = int(predictions[0])
            return self._class_names[label : label + 1].copy()
        return self._class_names[predictions]


def _data_frame(columns: dict[str, Any]) -> pd.DataFrame:
    """`pd.DataFrame(columns)` in half the time. For one image, that call would cost more than any detector.

    pandas is slow to copy the arrays and to index their names, so it gets numbered columns and a cached index.
    """
    numbered = dict(enumerate(columns.values()))
    table = pd.DataFrame(numbered, index=pd.RangeIndex(len(numbered[0])), copy=False)
    table.columns = _column_index(*columns).copy(deep=True)
    return table


@cache
def _column_index(*names: str) -> pd.Index:
    return pd.Index(names)


def pooled_classes(monitor: Monitor | None, titles: list[str], noun: str) -> str | None:
    """A warning, if some classes have no false-alarm guarantee of their own. `noun` is what an input is called."""
    calibration = monitor.calibration_ if monitor else None
    if calibration is None or not len(calibration.pooled_classes):
        return None
    names = _named(calibration.pooled_classes, titles)
    return (
        f"There are fewer than {calibration.min_class_size} calibration {noun}s for {names}. "
        f"Those are the test {noun}s that were set aside to decide which {noun}s to flag as unusual. "
        f"A class with so few uses the calibration {noun}s of all classes together. "
        f"Normal {noun}s of that class may then be flagged more often than intended. "
        "This does not affect the risk, or which predictions are accepted."
    )


def cannot_flag(monitor: Monitor | None, rate: float, titles: list[str], noun: str) -> str | None:
    """A warning, if some classes have too few calibration images for any p-value to be as low as `rate`.

    The lowest conformal p-value that n calibration images can give is 1 / (n + 1).
    """
    calibration = monitor.calibration_ if monitor else None
    if calibration is None:
        return None
    counts = calibration.counts
    ranked_among = np.where(counts < calibration.min_class_size, counts.sum(), counts)
    classes = np.flatnonzero(1 / (ranked_among + 1) > rate)
    if not len(classes):
        return None
    return (
        f"For {_named(classes, titles)}, the monitor has too few calibration {noun}s to flag anything. It needs "
        f"at least {math.ceil(1 / rate) - 1:,} for a false-alarm rate of {rate:g}. This does not affect the "
        "risk, or which predictions are accepted."
    )


def _named(classes: np.ndarray, titles: list[str]) -> str:
    if len(classes) == len(titles):
        return "every class"
    noun = "class" if len(classes) == 1 else "classes"
    return f"{noun} {listed(titles[k] for k in classes)}"
