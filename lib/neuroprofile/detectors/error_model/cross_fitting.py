"""Cross-fitting: each held-out example gets its features and its risk from a fit on the other folds.

Probes that were fitted on an example describe it too well. A regression on such features would trust the probes too
much, and a threshold set on such risks would be too lax.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from neuroprofile.detectors.error_model.examples import Examples
from neuroprofile.detectors.error_model.features import feature_matrix, feature_names
from neuroprofile.detectors.error_model.options import RegressionOptions, for_all_features, options_for
from neuroprofile.detectors.error_model.probes import Probes, SufficientStatistics, fit_probes
from neuroprofile.detectors.error_model.regression import (
    MIN_SPREAD,
    fit_error_regression,
    fit_ood_regression,
    probability,
)

N_FOLDS = 4
# Clean examples get at least this share of the regression's weight, however many copies there are. So the risk is
# calibrated for a mix of 25% clean and 75% transformed inputs, or for more clean ones if the examples have more.
CLEAN_SHARE = 0.25
# The copies of one input are far from independent, so each input counts as at most this many examples. Chosen by trial.
MAX_WEIGHT_OF_AN_INPUT = 5
# The OOD regression is sharpened until 95% of clean inputs have log odds under this, a probability of 0.1%.
CLEAN_OOD_LOG_ODDS = -7.0
# The largest factor for that, where the regression can hardly tell OOD inputs from clean ones.
MAX_SHARPENING = 7


class CrossFit:
    """The held-out examples in folds. An input, its copies and the other inputs of its group share a fold.

    Args:
        held_out: examples made from inputs that the network was not trained on.
        training: examples made from its training inputs. They are in every fit of the probes, and in no regression,
            since the network is too seldom wrong on them.
        augmentations: the test-time augmentations to average over.
        seed: seeds the folds.

    Attributes:
        predictions: (examples,), the network's.
        wrong: (examples,), whether each prediction is wrong.
    """

    def __init__(
        self, held_out: Examples, training: Examples | None, augmentations: Sequence[str], seed: int
    ) -> None:
        self._held_out = held_out
        self._training = training
        self._augmentations = augmentations
        self._options = options_for(held_out.encoder.kind.name)
        self._feature_names = feature_names(len(held_out.encoder.embeddings))
        self.predictions = held_out.encoding().logits.argmax(axis=1)
        self.wrong = self.predictions != held_out.labels

        self._folds = group_folds(held_out.groups[held_out.originals], N_FOLDS, seed)
        self._fold_statistics = [SufficientStatistics.of(held_out, fold) for fold in self._folds]
        self._total = sum(self._fold_statistics[1:], self._fold_statistics[0])
        if training:
            self._total += SufficientStatistics.of(training, slice(None))

    def probes(self) -> Probes:
        """Fitted on all examples, for scoring new inputs."""
        return fit_probes(self._total, self._held_out.encoder.widths)

    def features(self, without: str | None = None) -> np.ndarray:
        """(examples, features), from probes that saw neither the example's fold nor the family `without`."""
        held_out = self._held_out
        in_family = held_out.families == without  # all False for None, so that nothing is subtracted
        family = SufficientStatistics.of(held_out, in_family)
        if self._training:
            family += SufficientStatistics.of(self._training, self._training.families == without)
        total = self._total - family

        blocks = []
        for fold, fold_statistics in zip(self._folds, self._fold_statistics, strict=True):
            # What is both in the fold and in the family would otherwise be subtracted twice.
            statistics = total - fold_statistics + SufficientStatistics.of(held_out, fold & in_family)
            probes = fit_probes(statistics, held_out.encoder.widths)
            augmented = [held_out.encoding(name).some(fold) for name in self._augmentations]
            blocks.append(feature_matrix(held_out.encoding().some(fold), augmented, probes))
        rows_in_blocks = np.concatenate([np.flatnonzero(fold) for fold in self._folds])
        return np.vstack(blocks)[np.argsort(rows_in_blocks)]

    def error_weights(self, features: np.ndarray, learn_from: np.ndarray) -> np.ndarray:
        """The error regression, fitted on the examples in the mask `learn_from`."""
        is_clean = self._held_out.is_clean[learn_from]
        clean_weight = CLEAN_SHARE / (1 - CLEAN_SHARE) * (~is_clean).sum() / is_clean.sum()
        sample_weights = np.where(is_clean, max(1, clean_weight), 1.0)
        total_weight = min(len(sample_weights), MAX_WEIGHT_OF_AN_INPUT * is_clean.sum())
        sample_weights *= total_weight / sample_weights.sum()
        n_features = features.shape[1]  # after a fallback, only the first
        columns = self._options.error_columns(self._feature_names[:n_features])
        used = features[learn_from][:, columns]
        weights = fit_error_regression(used, self.wrong[learn_from], sample_weights)
        return for_all_features(weights, columns, n_features)

    def error_probabilities(self, features: np.ndarray, learn_from: np.ndarray) -> np.ndarray:
        """(examples,), each from a regression on those examples in the mask `learn_from` that are in other folds."""
        probabilities = np.empty(len(features))
        for fold in self._folds:
            weights = self.error_weights(features, learn_from & ~fold)
            probabilities[fold] = probability(weights, features[fold])
        return probabilities

    def ood_regression(self, features: np.ndarray, ood_features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`cross_fit_ood_regression`, on these examples and folds."""
        return cross_fit_ood_regression(
            features, ood_features, self._folds, self._held_out.is_clean, self._feature_names, self._options
        )


def group_folds(groups: np.ndarray, n_folds: int, seed: int) -> list[np.ndarray]:
    """A mask for each fold that is not empty. `groups` are numbered from 0, and none is divided."""
    fold_of_group = np.random.default_rng(seed).permutation(groups.max() + 1) % n_folds
    fold_of_example = fold_of_group[groups]
    return [fold_of_example == fold for fold in np.unique(fold_of_example)]


def cross_fit_ood_regression(
    features: np.ndarray,
    ood_features: np.ndarray,
    folds: Sequence[np.ndarray],
    is_clean: np.ndarray,
    names: Sequence[str],
    options: RegressionOptions,
) -> tuple[np.ndarray, np.ndarray]:
    """Learn to tell synthetic out-of-distribution (OOD) inputs from the examples.

    `is_clean` is a mask of the examples, and `names` are those of the features.

    Returns:
        The weights, fitted on all examples, and each example's probability of being OOD from a fit on the other
        folds, (examples,).
    """
    columns = options.ood_columns(names)
    features = features[:, columns]
    ood_features = ood_features[:, columns]
    learn_from = is_clean | options.ood_against_copies
    centre = features.mean(axis=0)
    spread = np.vstack([features, ood_features]).std(axis=0) + MIN_SPREAD
    log_odds = np.empty(len(features))
    for fold in folds:
        weights = fit_ood_regression(
            features[learn_from & ~fold], ood_features, centre, spread, options.ood_weight
        )
        log_odds[fold] = weights[0] + features[fold] @ weights[1:]
    # Where OOD inputs hardly stand out, their probability would drown the small risks of clean inputs. Multiplying
    # the log odds prevents that, and leaves the decision boundary where it is.
    clean_log_odds = np.quantile(log_odds[is_clean], 0.95)
    needed = CLEAN_OOD_LOG_ODDS / clean_log_odds if clean_log_odds < 0 else np.inf
    sharpening = np.clip(needed, 1, MAX_SHARPENING)
    weights = fit_ood_regression(features[learn_from], ood_features, centre, spread, options.ood_weight)
    return for_all_features(sharpening * weights, columns, len(names)), expit(sharpening * log_odds)
