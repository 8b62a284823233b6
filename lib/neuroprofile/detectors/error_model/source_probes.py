"""The two probes that a refitted error model has for its new source of inputs, and the features that they add.

- source_log_odds: against the network's prediction, under a linear classifier on all the layers' activations. A
  network's layers often separate the classes of a new source well, even where its own output layer fails.
- source_mahalanobis: as penultimate_mahalanobis, under class Gaussians of the new source. It gives the unfamiliarity.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from neuroprofile.detectors.error_model.encoding import Encoder
from neuroprofile.detectors.error_model.probes import ClassGaussians
from neuroprofile.detectors.log_odds import log_odds_against
from neuroprofile.trace import Trace

SOURCE_FEATURES = ("source_log_odds", "source_mahalanobis")  # they follow those of `features.feature_names`


class SourceProbes(NamedTuple):
    """What `refitting` adds to an error model.

    Attributes:
        classifier: (neurons + 1, classes), a linear map from `mean_roots`, with its intercept in the last row.
        gaussians: in the penultimate layer's embedding.
        first_weights: the error regression from before any refit, which every further refit starts from.
    """

    classifier: np.ndarray
    gaussians: ClassGaussians
    first_weights: np.ndarray

    def features(self, roots: np.ndarray, embeddings: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """(inputs, 2): the `SOURCE_FEATURES`, from the inputs' `mean_roots` and their mean embeddings."""
        class_scores = roots @ self.classifier[:-1] + self.classifier[-1]
        penultimate = embeddings[:, -len(self.gaussians.whitening) :]
        return np.column_stack(
            [log_odds_against(class_scores, predictions), nearest_class(self.gaussians, penultimate)]
        )

    def arrays(self) -> dict[str, Any]:
        """Named arrays for the error model's file."""
        return {
            "source_classifier": self.classifier,
            "source_whitening": self.gaussians.whitening,
            "source_means": self.gaussians.means,
            "source_first_weights": self.first_weights,
        }

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray]) -> Self | None:
        """The inverse of `arrays`, or None for an error model that was not refitted."""
        if "source_classifier" not in stored:
            return None
        return cls(
            classifier=stored["source_classifier"],
            gaussians=ClassGaussians(whitening=stored["source_whitening"], means=stored["source_means"]),
            first_weights=stored["source_first_weights"],
        )


def mean_roots(encoder: Encoder, traces: Sequence[Trace], n_inputs: int) -> np.ndarray:
    """(inputs, neurons): the signed square roots of all layers' activations, averaged over the augmentations.

    `traces` hold the inputs as given, and then all of them under each augmentation. Unlike an embedding, the result
    is not projected, since with few labels a classifier needs all that the layers know.
    """
    roots = np.vstack([encoder.roots(trace) for trace in traces])
    return roots.reshape(-1, n_inputs, roots.shape[1]).mean(axis=0)


def nearest_class(gaussians: ClassGaussians, embeddings: np.ndarray) -> np.ndarray:
    """(inputs,): log(1 + the squared Mahalanobis distance to the nearest class)."""
    return np.log1p(gaussians.squared_distances(embeddings).min(axis=1))
