"""What a user must be told about a result before trusting it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.run.folder import Run
from neuroprofile.wording import listed

if TYPE_CHECKING:
    from neuroprofile.detectors.monitor import Monitor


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
