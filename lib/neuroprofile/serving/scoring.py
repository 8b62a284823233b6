"""New images against a finished run or audit."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import require_finite
from neuroprofile.checks import require_number
from neuroprofile.data.dataset import file_names
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, UNSEEN, Calibration
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.detectors.histograms import distance_of
from neuroprofile.detectors.monitor import Monitor
from neuroprofile.detectors.shift import RiskScores
from neuroprofile.display import listed
from neuroprofile.images.image_set import ImageSet
from neuroprofile.images.pixel_range import scale_problem
from neuroprofile.images.preprocess import preprocess_for_files
from neuroprofile.images.reading.loading import images_for
from neuroprofile.images.reading.pictures import picture_set
from neuroprofile.serving.folder import ModelFolder
from neuroprofile.serving.watch import Watch

MAX_ERROR = 0.02
Scored = tuple[pd.DataFrame, RiskScores]  # the second is for an estimate of accuracy


class Scorer:
    """Reads the folder once. `model` is its network, or where to look for that instead."""

    def __init__(self, run: ModelFolder, model: Any = None) -> None:
        detectors = run.require_scorable().detectors()
        self._wording = run.wording
        self.dataset, self.net = run.dataset, run.classifier(layers=True, model=model)
        self.profiles = run.profiles() if detectors.profiles else None
        self.monitor = run.monitor() if detectors.monitor else None
        self.errors = run.errors(self.net) if detectors.error_model else None
        remedy = run.wording.gain_watch
        self._why_no_watch = f"{run.folder} lacks what a watch needs, which is new in version 0.2. {remedy}."
        self._checks_pixels = "pixels" not in (run.source_record["settings"].get("despite") or ())
        self.tested = run.tested_classes()
        self._names, self._turns = pd.Series(self.dataset.class_names).array, dict[int, Any]()
        self._signature = self.net.trace(np.empty((0, *self.dataset.shape))).signature
        self._preprocess = preprocess_for_files(self.dataset)
        framing = replace(self._preprocess.framing, check_each_depth=True)
        self._framing = framing or replace(framing, resize=self.dataset.shape[:2])
        if self.profiles:
            test = run.table("real_distances").query("set == 'test'").dropna(subset="distance")
            distances, classes = test.distance.to_numpy(float), test.prediction.to_numpy(int)
            self._held_out = Calibration(distances, classes, self.dataset.n_classes, 0)

    def read(self, images: Any, false_alarm_rate: float, warn: Callable[[str], None]) -> ImageSet:
        """The images in the model's shape, if they are on its scale."""
        require_number("The false-alarm rate", false_alarm_rate, above=0, at_most=1)
        data = images_for(images, self.dataset.shape, self._preprocess)
        owner = self._wording.scale_source
        if self._checks_pixels and (problem := scale_problem(data.images, self.dataset.values[:2], owner)):
            raise ValueError(problem)
        if unflaggable := cannot_flag(self.monitor, false_alarm_rate, self.dataset.titles):
            warn(unflaggable)
        return data

    def pictures(self, folder: Path, files: list[str]) -> tuple[ImageSet | None, list[str]]:
        """Those of the files that can be read, in memory, and why each of the others cannot."""

        def read(names: list[str]) -> ImageSet:
            data = picture_set(folder, names, self.dataset.shape[2], self._framing)
            if data.images.shape[1:] != self.dataset.shape:
                found = f"{folder / names[0]} has the shape {data.images.shape[1:]} after resizing"
                raise ValueError(
                    f"{found}, but the model was tested on {self.dataset.shape}. Audit with a --crop."
                )
            return replace(data, images=data.images[:])

        with suppress(ValueError, OSError):
            return read(files), []
        faults = {}
        for name in files:
            try:
                read([name])
            except (ValueError, OSError) as error:
                faults[name] = str(error)
        readable = [name for name in files if name not in faults]
        return read(readable) if readable else None, [*faults.values()]

    def caveats(self) -> Iterator[str]:
        """What this folder cannot give, whatever the images."""
        if self.monitor:
            yield from filter(None, [pooled_classes(self.monitor, self.dataset.titles)])
        else:
            yield self._wording.no_monitor
        if not self.tested.all():
            names = listed(self._names[~self.tested])
            yield f"No test image is of class {names}, so no figure or threshold holds for such answers."
        if not self.errors:
            yield self._wording.no_error_model
        elif not self.can_watch:
            yield f"Nothing is marked as accepted. {self._why_no_watch}"
        elif self.errors.fallback_:
            yield self.errors.fallback_

    @property
    def can_watch(self) -> bool:
        return bool(self.errors and self.errors.held_out_.predictions.size)

    def watchable(self) -> ErrorModel:
        if not (self.errors and self.can_watch):
            raise ValueError(self._why_no_watch)
        return self.errors

    def watch(self, max_error: float, score: Callable[..., pd.DataFrame]) -> Watch:
        self.watchable().threshold(max_error=max_error)  # which warns if nothing can be accepted
        return Watch(self.watchable().held_out_, max_error, self.tested, score)

    def parts(self, n: int) -> list[slice]:
        """The batches in which so many images are scored, wherever that is done."""
        return [*self._signature.batches((n, *self.dataset.shape))] or [slice(0, 0)]

    def table(
        self, images: Any, sources: Sequence[str] | None = None, rate: float = FALSE_ALARM_RATE
    ) -> pd.DataFrame:
        """A row for each image."""
        tables = [self.scored(images[part], sources, part, rate)[0] for part in self.parts(len(images))]
        return pd.concat(tables, ignore_index=True) if tables[1:] else tables[0]

    def scored(self, batch: np.ndarray, sources: Sequence[str] | None, part: slice, rate: float) -> Scored:
        """`batch` is that `part` of a set, whose files are `sources`."""
        require_finite(batch, "Images", part.start)
        rows, nothing = np.arange(part.start, part.stop), np.full(len(batch), np.nan)
        # A framework spreads one call over the cores, so taking turns costs little. A lock does not survive a fork.
        turn = self._turns.setdefault(os.getpid(), Lock())
        with nullcontext() if self.net.backend.is_thread_safe else turn:
            if self.errors and len(batch):
                evidence, viewed, trace = self.errors.score_batch(batch, first_row=part.start)
            else:
                trace, viewed = self.net.trace(batch), None
                evidence = RiskScores(nothing, nothing, trace.predictions)
        predictions = evidence.predictions
        profiles, monitor = (self.profiles, self.monitor) if len(batch) else (None, None)
        distances = distance_of(profiles, trace) if profiles else nothing
        p_values, novelty = monitor.assess(trace, viewed) if monitor else (nothing, nothing)
        columns = {
            "source": rows if sources is None else np.array(file_names(sources, rows), object),
            "prediction": predictions,
            "class_name": self._names[predictions],
            "confidence": trace.probabilities.max(axis=1),
            "distance": distances,
            "percentile": self._held_out.percentile(distances, predictions) if profiles else nothing,
            "p_value": pd.arrays.FloatingArray(p_values, np.isnan(p_values)),
            "flagged": pd.arrays.BooleanArray(p_values <= rate, np.isnan(p_values)),
            "risk": np.where(self.tested[predictions], evidence.risks, np.nan),
            "novelty": np.where(novelty < UNSEEN, novelty, np.nan),
        }
        columns |= {"unfamiliarity": evidence.unfamiliarity} if self.can_watch else {}
        return pd.DataFrame(columns), evidence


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
