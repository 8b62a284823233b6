"""The Mahalanobis distance of an input's activations from its predicted class, and the relative version of it.

For activations x that are predicted as class c, with the class's mean m_c and a covariance S:

    mahalanobis(x) = (x - m_c)' inv(S) (x - m_c)
    relative_mahalanobis(x) = mahalanobis(x) - (x - m)' inv(S_all) (x - m)

Here m and S_all are those of all training inputs together. The first score is from Lee, Lee, Lee and Shin, "A Simple
Unified Framework for Detecting Out-of-Distribution Samples and Adversarial Attacks", NeurIPS 2018. The second is
from Ren et al., "A Simple Fix to Mahalanobis Distance for Improving Near-OOD Detection", 2021.

Both papers take the nearest class, with one covariance that is tied across the classes. We take the predicted class.
Our plain distance uses that class's own covariance, and the relative one tries both.

Dead neurons make a covariance singular. So S is replaced by (1 - s) S + s v I, where s is the shrinkage and v is
the mean variance of a neuron within its class.
"""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np
from sklearn.preprocessing import normalize

from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.study.baselines.base import Baseline, class_slices, covariance_of, score_by_class, variants
from neuroprofile.trace import Trace

SHRINKAGES = (0.01, 0.0001, 0.001, 0.1, 0.3, 0.6, 0.9)  # the values of s that tuning tries


def fit_mahalanobis(train: Trace, labels: np.ndarray, unit_length: bool) -> Iterator[Baseline]:
    """Both scores. With `unit_length`, every input's activations are first scaled to a length of 1."""
    gaussians = _ClassGaussians(train.activations, labels, unit_length)
    # Tuning scores one trace under every option, so the distances under each of the three covariances are kept.
    distances = lru_cache(maxsize=3)(gaussians.distances)

    def plain(trace: Trace, shrinkage: float, covariance: str = "per-class") -> np.ndarray:
        return distances(trace, covariance)[:, SHRINKAGES.index(shrinkage)]

    def relative(trace: Trace, shrinkage: float, covariance: str) -> np.ndarray:
        from_class = plain(trace, shrinkage, covariance)
        from_all = plain(trace, shrinkage, "overall")
        return np.where(from_class == UNSEEN, UNSEEN, from_class - from_all)

    sizes = {
        "tied": gaussians.tied.axes.nbytes,
        "per-class": sum(each.axes.nbytes for each in gaussians.per_class.values()),
    }
    yield from variants(
        "mahalanobis",
        plain,
        {"shrinkage": SHRINKAGES},
        stored_bytes=sizes["per-class"],
        unit_length=unit_length,
    )
    for covariance, size in sizes.items():
        yield from variants(
            "relative_mahalanobis",
            relative,
            {"shrinkage": SHRINKAGES, "covariance": [covariance]},
            stored_bytes=size + gaussians.overall.axes.nbytes,
            unit_length=unit_length,
        )


class _ClassGaussians:
    """The means and covariances of training `activations` (inputs, neurons), which are sorted by label."""

    def __init__(self, activations: np.ndarray, labels: np.ndarray, unit_length: bool) -> None:
        slices = class_slices(labels)
        self.scaled = normalize if unit_length else np.copy
        # The one copy is centred in place, twice. A further copy would set the study's peak memory.
        rows = self.scaled(activations)
        self.overall_mean = rows.mean(axis=0, dtype=float)
        rows -= self.overall_mean
        self.overall = covariance_of(rows)

        self.class_offsets = {}  # from the overall mean to each class's mean
        for label, members in slices.items():
            self.class_offsets[label] = rows[members].mean(axis=0, dtype=float)
            rows[members] -= self.class_offsets[label]
        self.tied = covariance_of(rows)
        self.per_class = {label: covariance_of(rows[members]) for label, members in slices.items()}

        # All classes shrink toward the same variance, since a class of one input has none of its own.
        total_variance = self.tied.variances.sum() or self.overall.variances.sum()
        self.mean_variance = total_variance / rows.shape[1] or 1.0

    def distances(self, trace: Trace, covariance: str) -> np.ndarray:
        """(inputs, shrinkages): the squared distances under the "per-class", "tied" or "overall" covariance."""
        return score_by_class(trace, self.per_class, partial(self._from_class, covariance), len(SHRINKAGES))

    def _from_class(self, covariance: str, label: int, activations: np.ndarray) -> np.ndarray:
        """`distances` for `activations` (inputs, neurons) that are all predicted as `label`."""
        offsets = self.scaled(activations) - self.overall_mean
        if covariance == "overall":
            variances, axes = self.overall
        else:
            variances, axes = self.tied if covariance == "tied" else self.per_class[label]
            offsets -= self.class_offsets[label]

        # Shrinking keeps the axes and changes only the variances, so one projection serves every shrinkage.
        shrinkages = np.array(SHRINKAGES)
        added_variances = shrinkages * self.mean_variance
        shrunk_variances = np.outer(variances, 1 - shrinkages) + added_variances
        along_axes = (offsets @ axes) ** 2
        distances = along_axes @ (1 / shrunk_variances)
        if len(variances) < offsets.shape[1]:
            # In the directions that the axes leave out, the added variance is all that there is.
            off_axes = (offsets**2).sum(axis=1) - along_axes.sum(axis=1)
            distances += off_axes.clip(0)[:, None] / added_variances
        return distances
