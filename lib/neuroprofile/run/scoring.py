"""`neuroprofile score`: new images against a finished run."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.changes.surroundings import scale_caution
from neuroprofile.checks import require_number
from neuroprofile.data.to_shape import load_for_shape
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.calibration import Calibration
from neuroprofile.detectors.distances import distance_of
from neuroprofile.detectors.errors.model import Tally
from neuroprofile.models.preprocess import preprocess_of
from neuroprofile.run.cautions import monitor_caveats
from neuroprofile.run.folder import Run


def score_images(
    run: Run, path: Path, *, false_alarm_rate: float, say: Callable[[str], None]
) -> Iterator[pd.DataFrame]:
    """A row per image, a batch at a time. All but the pictures themselves is checked before the first batch."""

    def warn(text: str) -> None:
        say(f"Warning: {text}")

    require_number("--false-alarm-rate", false_alarm_rate, above=0, at_most=1)
    run.require("03_density")
    dataset, profiles = run.dataset, run.profiles()
    data = load_for_shape(path, dataset.shape, preprocess=preprocess_of(dataset))
    if data.images.shape[1:] != dataset.shape:
        raise ValueError(
            f"The images in {path} have shape {data.images.shape[1:]}, but the run's have {dataset.shape}."
        )
    if caution := scale_caution(data.images, dataset.values[:2], "the training set"):
        warn(caution)
    net = run.classifier(layers=True)
    monitor = run.monitor() if run.manifest.stands("08_monitor") else None
    no_monitor = (
        "p_value, flagged and novelty are empty, because this run has no monitor. Run its stage 08_monitor."
    )
    for caveat in monitor_caveats(monitor, false_alarm_rate, dataset.titles) if monitor else [no_monitor]:
        warn(caveat)
    errors = run.errors(net) if run.manifest.stands("10_errors") else None
    no_errors = "risk is empty, because this run has no error model. Run its stage 10_errors."
    if caution := errors.fallback_ if errors else no_errors:
        warn(caution)
    tally = Tally(errors) if errors else None
    test = run.table("real_distances").query("set == 'test'").dropna(subset="distance")
    held_out = Calibration(test.distance.to_numpy(), test.prediction.to_numpy(int), dataset.n_classes, 0)
    sources = np.arange(len(data.images)) if data.sources is None else np.array(data.sources)
    unscored = 0
    for part in batches(data.images.shape):
        batch = data.images[part]
        trace = net.trace(batch)
        predictions, distances = trace.predictions, distance_of(profiles, trace)
        p_values = pd.Series(monitor.p_value(trace) if monitor else np.nan, range(len(trace)), "Float64")
        novelty = monitor.parts(trace)[0] if monitor else np.nan
        unscored += int(np.isnan(distances).sum())
        yield pd.DataFrame(
            {
                "source": sources[part],
                "prediction": predictions,
                "class_name": np.array(dataset.class_names)[predictions],
                "confidence": trace.probabilities.max(axis=1),
                "distance": distances,
                "percentile": held_out.percentile(distances, predictions),
                "p_value": p_values,
                "flagged": p_values <= false_alarm_rate,
                "risk": tally.risk(batch, trace) if tally else np.nan,
                "novelty": np.where(novelty < UNSEEN, novelty, np.nan),
            }
        )
    if unscored:
        warn(f"{unscored:,} images have no distance, because their predicted class has no profile.")
    if tally:
        value, low, high = tally.accuracy()
        say(f"Estimated accuracy: {value:.1%} (95% interval {low:.1%} to {high:.1%}).")
