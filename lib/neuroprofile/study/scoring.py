"""`neuroprofile score`: new images against a finished run."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.checks import require_number
from neuroprofile.data.to_shape import load_for_shape
from neuroprofile.metamorphic.noise import ValueRange
from neuroprofile.profiles.monitor import Monitor
from neuroprofile.study.distances import distance_table, percentile_among
from neuroprofile.study.run import Run
from neuroprofile.study.shown import listed


def score_images(
    run: Run, path: Path, *, false_alarm_rate: float, warn: Callable[[str], None]
) -> Iterator[pd.DataFrame]:
    """A row per image, a batch at a time. Everything is checked before the first batch."""
    require_number("--false-alarm-rate", false_alarm_rate, above=0, at_most=1)
    run.require("03_density")
    dataset, profiles = run.dataset, run.profiles()
    data = load_for_shape(path, tuple(dataset.image_shape))
    if list(data.images.shape[1:]) != dataset.image_shape:
        raise ValueError(
            f"The images in {path} have shape {data.images.shape[1:]}, but the run's have {tuple(dataset.image_shape)}."
        )
    seen, known = ValueRange.of(data.images), dataset.values
    if not 0.05 < seen.span / known.span < 2:
        warn(
            f"These pixels run from {seen.low:g} to {seen.high:g}, but the run's from {known.low:g} to "
            f"{known.high:g}. Give images on the scale of its training set."
        )
    net = run.classifier()
    monitor = run.monitor() if run.manifest.stands("08_monitor") else None
    for caveat in _caveats(monitor, false_alarm_rate, dataset.titles):
        warn(caveat)
    held_out = run.table("real_distances").query("set == 'test'")
    sources = np.arange(len(data.images)) if data.sources is None else np.array(data.sources)
    unscored = 0
    for part in batches(data.images.shape):
        trace = net.trace(data.images[part])
        table = distance_table(profiles, trace, "scored")
        p_values = pd.Series(monitor.p_value(trace) if monitor else np.nan, table.index, "Float64")
        unscored += int(table.distance.isna().sum())
        yield pd.DataFrame(
            {
                "source": sources[part],
                "prediction": table.prediction,
                "class_name": np.array(dataset.class_names)[table.prediction],
                "confidence": trace.probabilities.max(axis=1),
                "distance": table.distance,
                "percentile": percentile_among(held_out, table),
                "p_value": p_values,
                "flagged": p_values <= false_alarm_rate,
            }
        )
    if unscored:
        warn(f"{unscored:,} images have no distance, because their predicted class has no profile.")


def _caveats(monitor: Monitor | None, rate: float, titles: list[str]) -> Iterator[str]:
    if monitor is None or (held := monitor.calibration_) is None:
        yield "p_value and flagged are empty, because this run has no monitor. Run its stage 08_monitor."
        return
    if len(held.pooled_classes):
        yield (
            f"Too few held-out images were predicted as {listed(titles[k] for k in held.pooled_classes)}. Their "
            "p-values come from all classes pooled, with no guarantee for the class itself."
        )
    ranked_among = np.where(held.counts < held.min_class_size, held.counts.sum(), held.counts)
    if len(deaf := np.flatnonzero(1 / (ranked_among + 1) > rate)):
        yield (
            f"At a rate of {rate:g}, nothing predicted as {listed(titles[k] for k in deaf)} can be flagged: that "
            f"takes {math.ceil(1 / rate) - 1:,} held-out images a class."
        )
