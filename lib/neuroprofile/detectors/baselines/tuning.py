"""Which baselines enter the contest, and the choice of each one's options on the design inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.detectors.baselines.common import Baseline
from neuroprofile.detectors.baselines.confidence import FORMULAS, Confidence, Energy
from neuroprofile.detectors.baselines.mahalanobis import Mahalanobis
from neuroprofile.detectors.baselines.neighbours import Neighbours
from neuroprofile.detectors.baselines.surprise import FEATURE_COUNTS, DistanceSurprise, LikelihoodSurprise
from neuroprofile.trace import Trace

# Past this, a covariance for each class takes gigabytes and hours, and the baselines that need one are left out.
MOST_NEURONS_FOR_COVARIANCE = 4096


def rivals(n_neurons: int, *, fast: bool = False) -> Iterator[Baseline]:
    """Each baseline, unfitted, once for each option that needs a fit. `fast` leaves out the surprise scores."""
    narrow = n_neurons <= MOST_NEURONS_FOR_COVARIANCE
    yield from map(Confidence, FORMULAS)
    yield Energy()
    if narrow:
        yield from (Mahalanobis(unit_length) for unit_length in (False, True))
    if narrow and not fast:
        # A limit that the layer never reaches would repeat the work done for no limit.
        yield from (LikelihoodSurprise(count) for count in FEATURE_COUNTS if (count or 0) < n_neurons)
    if not fast:
        yield DistanceSurprise()
    yield Neighbours()


def tune(
    baselines: Iterable[Baseline],
    train: Trace,
    labels: Any,
    design: Trace,
    objective: Callable[[np.ndarray], float],
) -> dict[str, Baseline]:
    """Fit on every row of `train`, and keep for each name the variant whose scores maximise `objective`.

    The customary options come first: they win a tie, and stand if the objective is NaN.
    """
    best: dict[str, tuple[float, Baseline]] = {}
    for baseline in baselines:
        start = perf_counter()
        baseline.fit(train, labels)
        baseline.fit_seconds = perf_counter() - start
        for variant in baseline.variants():
            scores = variant.score(design) if variant.options != "none" else None
            merit = -np.inf if scores is None else float(np.nan_to_num(objective(scores), nan=-np.inf))
            if variant.name not in best or merit > best[variant.name][0]:
                best[variant.name] = merit, variant
    return {name: variant for name, (_, variant) in best.items()}


def describe(tuned: Mapping[str, Baseline]) -> pd.DataFrame:
    return pd.DataFrame({"baseline": list(tuned), "options": [each.options for each in tuned.values()]})


def costs(tuned: Mapping[str, Baseline]) -> pd.DataFrame:
    """Of each on its own, with its chosen options and without the tuning."""
    rows = [(each.fit_seconds, each.stored_bytes / 1e6) for each in tuned.values()]
    return pd.DataFrame(rows, list(tuned), ["fit_seconds", "stored_mb"])
