"""The features from which the error model's regressions predict. The ONNX export builds the same ones, by name.

Every feature but `own_log_odds` is of the input's encoding averaged over its test-time augmentations. "Log odds" are
those against the class that the network predicts for the input as given, so higher is more suspect.

- mean_log_odds: under the averaged logits.
- own_log_odds: under the logits of the input as given. This is the network's plain confidence.
- softened_log_odds: under the averaged logits at a higher temperature, so that more classes than the runner-up count.
- logit_std: the standard deviation of the logits over the classes.
- predicted_logit: the predicted class's logit, less the mean of all.
- corrected_log_odds: under the logits plus the logit correction (see `probes`).
- lda_log_odds: under the LDA's scores.
- LAYER_mahalanobis: log(1 + the squared Mahalanobis distance to the nearest class), for each layer.
- LAYER_log_odds: under that layer's class Gaussians, for each layer.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from neuroprofile.arrays import batches
from neuroprofile.detectors.error_model.encoding import Encoding
from neuroprofile.detectors.error_model.probes import Probes
from neuroprofile.detectors.log_odds import log_odds_against

# Both were chosen by trial. Stored error models are scored with them, so a change needs a new format version.
LOGIT_TEMPERATURE = 3  # for softened_log_odds
PROBE_TEMPERATURE = 2.0  # for corrected_log_odds and lda_log_odds

FROM_LOGITS = ("mean_log_odds", "own_log_odds", "softened_log_odds", "logit_std", "predicted_logit")


def layer_names(n_layers: int) -> list[str]:
    """What stands for LAYER in the names of the features, from the earliest layer on."""
    return [f"layer_{number}" for number in range(n_layers - 1)] + ["penultimate"]


@cache
def feature_names(n_layers: int) -> tuple[str, ...]:
    """In the order of the columns of `feature_matrix`, and of the stored weights."""
    layers = layer_names(n_layers)
    return (
        *FROM_LOGITS,
        "corrected_log_odds",
        "lda_log_odds",
        *(f"{layer}_mahalanobis" for layer in layers),
        *(f"{layer}_log_odds" for layer in layers),
    )


def by_name(features: np.ndarray, n_layers: int) -> dict[str, np.ndarray]:
    """The columns of a `feature_matrix`."""
    return dict(zip(feature_names(n_layers), features.T, strict=True))


def feature_matrix(own: Encoding, augmented: Sequence[Encoding], probes: Probes) -> np.ndarray:
    """(inputs, features), from the encoding of the inputs as given and that under each augmentation."""
    mean = Encoding.mean([own, *augmented])
    n_layers = len(probes.gaussians)
    blocks = []
    # In batches, since each layer gives a distance to every class.
    for rows in batches((*mean.logits.shape, n_layers)):
        features = _features(own.logits[rows], mean.some(rows), probes)
        blocks.append(np.array([features[name] for name in feature_names(n_layers)], np.float64))
    return np.concatenate(blocks, axis=1).T


def _features(own_logits: np.ndarray, mean: Encoding, probes: Probes) -> dict[str, np.ndarray]:
    """Each feature by name, as (inputs,)."""
    predictions = own_logits.argmax(axis=1)
    corrected_logits = mean.logits + _linear(mean.embeddings, probes.logit_correction)
    class_scores = {
        "mean_log_odds": mean.logits,
        "own_log_odds": own_logits,
        "softened_log_odds": mean.logits / LOGIT_TEMPERATURE,
        "corrected_log_odds": corrected_logits / PROBE_TEMPERATURE,
        "lda_log_odds": _linear(mean.embeddings, probes.lda) / PROBE_TEMPERATURE,
    }
    features = {
        "logit_std": mean.logits.std(axis=1),
        "predicted_logit": mean.logits[np.arange(len(predictions)), predictions],
    }
    distances = probes.squared_distances(mean.embeddings)
    nearest = np.log1p(distances.min(axis=2))
    log_likelihoods = -distances / 2
    for number, layer in enumerate(layer_names(len(distances))):
        features[f"{layer}_mahalanobis"] = nearest[number]
        class_scores[f"{layer}_log_odds"] = log_likelihoods[number]
    # All at once, since for a single input the time goes by the number of NumPy calls.
    log_odds = log_odds_against(np.array(list(class_scores.values())), predictions)
    return features | dict(zip(class_scores, log_odds, strict=True))


def _linear(embeddings: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return embeddings @ weights[:-1] + weights[-1]
