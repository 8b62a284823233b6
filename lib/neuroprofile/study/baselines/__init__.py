"""The published detectors that the study compares the monitor with, one method to a file.

Each `fit_*` function takes the training trace and labels that `sorted_by_class` returns. It fits its method once,
and yields a `Baseline` for every combination of the method's options, with the customary combination first.
`benchmark.tune` then keeps the best combination. All scores are higher for more suspect inputs.

To add a baseline, write such a function, list it in `baseline_fitters`, and describe it in `names.DETECTORS`.
"""

from functools import partial

from neuroprofile.study.baselines.base import Baseline, Fitter, sorted_by_class
from neuroprofile.study.baselines.gaussians import GaussianProfiles
from neuroprofile.study.baselines.logits import fit_logit_scores
from neuroprofile.study.baselines.mahalanobis import fit_mahalanobis
from neuroprofile.study.baselines.neighbours import fit_neighbours
from neuroprofile.study.baselines.surprise import fit_distance_surprise, fit_likelihood_surprise

__all__ = ["Baseline", "Fitter", "GaussianProfiles", "baseline_fitters", "sorted_by_class"]

MOST_NEURONS_FOR_COVARIANCE = 4096  # beyond this, a covariance for each class takes gigabytes and hours
# How many neurons the likelihood surprise may keep. 300 is the default of the dnn-tip package.
SURPRISE_FEATURES = (300, 10, 50)


def baseline_fitters(n_neurons: int, *, fast: bool = False) -> list[Fitter]:
    """The `fit_*` functions for a layer of `n_neurons`, each once for every option that needs a fit of its own.

    `fast` leaves out the two surprise adequacy scores, which are the slowest. The nearest neighbours come last.
    """
    fitters: list[Fitter] = [fit_logit_scores]
    if n_neurons <= MOST_NEURONS_FOR_COVARIANCE:
        fitters.append(partial(fit_mahalanobis, unit_length=False))
        fitters.append(partial(fit_mahalanobis, unit_length=True))
        if not fast:
            counts = [count for count in SURPRISE_FEATURES if count < n_neurons]
            fitters += [partial(fit_likelihood_surprise, features=count) for count in (*counts, None)]
    if not fast:
        fitters.append(fit_distance_surprise)
    fitters.append(fit_neighbours)
    return fitters
