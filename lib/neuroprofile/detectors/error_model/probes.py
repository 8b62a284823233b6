"""Three linear probes on the layers' embeddings. Each gives a second opinion on the network's prediction.

- The *logit correction* is a ridge regression. It predicts how far a transformation has moved the logits from those
  of the clean input, so that adding it undoes the transformation's effect.
- The *LDA* (linear discriminant analysis) is a classifier that, unlike the network, has seen transformed inputs.
- The *class Gaussians* of each layer describe clean inputs. They give the Mahalanobis distance to each class, as in
  Lee et al., "A simple unified framework for detecting out-of-distribution samples and adversarial attacks" (2018).

All three have closed forms in sums over the examples. So leaving a fold or a family out of a fit is a subtraction.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy

from neuroprofile.detectors.error_model.encoding import layer_columns
from neuroprofile.detectors.error_model.examples import Examples

# The ridge that is added to a covariance is this share of the variance, for each dimension per clean input. So it
# grows where there are few inputs for many dimensions. This constant and the next two were chosen by trial.
RIDGE_PER_DIMENSION = 0.1
MIN_RIDGE = 1e-3
# Added to each variance, which is about 1 on average, so that a dimension that never varies gets a ridge too.
VARIANCE_OFFSET = 0.05


class Moments(NamedTuple):
    """Sums over the embeddings x of some labelled examples.

    Attributes:
        counts: (classes,), the number of examples.
        sums: (classes, dimensions), the sum of x.
        products: (dimensions, dimensions), the sum of the outer products of x with itself, over all classes.
    """

    counts: np.ndarray
    sums: np.ndarray
    products: np.ndarray

    @classmethod
    def of(cls, embeddings: np.ndarray, labels: np.ndarray, n_classes: int) -> Self:
        """From `embeddings` (examples, dimensions) and `labels` (examples,)."""
        one_hot = scipy.sparse.eye_array(n_classes, dtype=embeddings.dtype, format="csr")[labels]
        return cls(
            counts=np.bincount(labels, minlength=n_classes),
            sums=(one_hot.T @ embeddings).astype(float),
            products=(embeddings.T @ embeddings).astype(float),
        )


@dataclass(frozen=True)
class ClassGaussians:
    """A Gaussian for each class in one layer's embedding. All classes share one covariance.

    Attributes:
        whitening: (width, width), the map under which that covariance is the identity.
        means: (classes, width), already whitened.
    """

    whitening: np.ndarray
    means: np.ndarray

    @classmethod
    def fit(cls, moments: Moments, ridge: float) -> Self:
        """From the `moments` of this layer alone. `ridge` is added to every variance."""
        counts, sums, products = moments
        sample_means = sums / np.maximum(counts, 1)[:, None]
        degrees_of_freedom = max(1, counts.sum() - np.count_nonzero(counts))
        covariance = (products - sums.T @ sample_means) / degrees_of_freedom
        variances, axes = np.linalg.eigh(covariance + ridge * np.eye(len(covariance)))
        whitening = axes / np.sqrt(np.maximum(variances, ridge))
        # One pseudo-example at the overall mean gives a rare or absent class a mean too.
        overall_mean = sums.sum(axis=0) / max(1, counts.sum())
        means = (sums + overall_mean) / (counts + 1)[:, None]
        return cls(whitening=whitening.astype(np.float32), means=(means @ whitening).astype(np.float32))

    def squared_distances(self, embeddings: np.ndarray) -> np.ndarray:
        """(inputs, classes): the squared Mahalanobis distances of `embeddings` (inputs, width)."""
        whitened = embeddings @ self.whitening
        squared_lengths = np.einsum("ij,ij->i", whitened, whitened)[:, None]
        return np.maximum(squared_lengths - 2 * whitened @ self.means.T + self._squared_mean_lengths, 0)

    @cached_property
    def _squared_mean_lengths(self) -> np.ndarray:
        return (self.means**2).sum(axis=1)


class Probes(NamedTuple):
    """The three fitted probes.

    Attributes:
        logit_correction: (dimensions + 1, classes), a linear map with its intercept in the last row.
        lda: likewise. It gives a score for each class.
        gaussians: those of each layer.
    """

    logit_correction: np.ndarray
    lda: np.ndarray
    gaussians: list[ClassGaussians]

    def squared_distances(self, embeddings: np.ndarray) -> np.ndarray:
        """(layers, inputs, classes): squared Mahalanobis distances, from `Encoding.embeddings`."""
        columns = layer_columns([len(layer.whitening) for layer in self.gaussians])
        layers = zip(self.gaussians, columns, strict=True)
        return np.array([layer.squared_distances(embeddings[:, own]) for layer, own in layers])


@dataclass(frozen=True)
class SufficientStatistics:
    """All the sums that the probes are fitted from. Those of different examples can be added and subtracted.

    An example's *residual* is the logits of its clean original minus its own, so it is 0 for a clean example.

    Attributes:
        every: over all examples, clean or transformed.
        clean: over the clean examples.
        residual_sum: (classes,).
        residual_products: (dimensions, classes), the sum of the outer products of embedding and residual.
    """

    every: Moments
    clean: Moments
    residual_sum: np.ndarray
    residual_products: np.ndarray

    @classmethod
    def of(cls, examples: Examples, chosen: np.ndarray | slice) -> Self:
        """Over the `chosen` examples, without augmentation."""
        logits, embeddings = examples.encoding()
        embeddings = embeddings[chosen]
        labels = examples.labels[chosen]
        is_clean = examples.is_clean[chosen]
        residuals = logits[examples.originals[chosen]] - logits[chosen]
        return cls(
            every=Moments.of(embeddings, labels, n_classes=logits.shape[1]),
            clean=Moments.of(embeddings[is_clean], labels[is_clean], n_classes=logits.shape[1]),
            residual_sum=residuals.sum(axis=0, dtype=float),
            residual_products=(embeddings.T @ residuals).astype(float),
        )

    def __add__(self, other: Self) -> "SufficientStatistics":
        return self._combined(np.add, other)

    def __sub__(self, other: Self) -> "SufficientStatistics":
        return self._combined(np.subtract, other)

    def _combined(self, operation: np.ufunc, other: Self) -> "SufficientStatistics":
        return SufficientStatistics(
            every=Moments(*map(operation, self.every, other.every)),
            clean=Moments(*map(operation, self.clean, other.clean)),
            residual_sum=operation(self.residual_sum, other.residual_sum),
            residual_products=operation(self.residual_products, other.residual_products),
        )


def fit_probes(statistics: SufficientStatistics, widths: list[int]) -> Probes:
    """Solve for the three probes. `widths` are those of the layers' embeddings."""
    counts, sums, products = statistics.every
    n_examples = max(1, counts.sum())
    n_clean = max(1, statistics.clean.counts.sum())
    centre = sums.sum(axis=0) / n_examples
    covariance = products / n_examples - np.outer(centre, centre)
    ridge = np.diag(ridge_share(len(centre), n_clean) * (np.diag(covariance).clip(0) + VARIANCE_OFFSET))

    # Ridge regression of the residual on the embedding.
    mean_residual = statistics.residual_sum / n_examples
    cross_covariance = statistics.residual_products / n_examples - np.outer(centre, mean_residual)
    correction_weights = scipy.linalg.solve(covariance + ridge, cross_covariance, assume_a="sym")
    correction_intercepts = mean_residual - centre @ correction_weights

    # LDA with equal class priors. One pseudo-example at the centre gives a rare or absent class a mean too.
    class_offsets = (sums + centre) / (counts + 1)[:, None] - centre
    between_classes = (class_offsets.T * counts / n_examples) @ class_offsets
    lda_weights = scipy.linalg.solve(covariance - between_classes + ridge, class_offsets.T, assume_a="sym")
    lda_intercepts = -((class_offsets / 2 + centre) * lda_weights.T).sum(axis=1)

    gaussians = []
    clean = statistics.clean
    for columns, width in zip(layer_columns(widths), widths, strict=True):
        moments = Moments(
            counts=clean.counts, sums=clean.sums[:, columns], products=clean.products[columns, columns]
        )
        gaussians.append(ClassGaussians.fit(moments, ridge_share(width, n_clean)))

    return Probes(
        logit_correction=np.vstack([correction_weights, correction_intercepts], dtype=np.float32),
        lda=np.vstack([lda_weights, lda_intercepts], dtype=np.float32),
        gaussians=gaussians,
    )


def ridge_share(n_dimensions: int, n_clean: int) -> float:
    """The ridge for a covariance, as a share of the variance."""
    return MIN_RIDGE + RIDGE_PER_DIMENSION * n_dimensions / n_clean
