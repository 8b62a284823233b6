"""Refitting an error model for a new source of inputs, from a few labelled ones.

The new log odds of an error are a + b * (the first error model's) + c * source_log_odds (see `source_probes`). This is
stacking (Wolpert, 1992): a, b and c are fitted on out-of-fold features. Their prior is the first error model as it is,
so that few labels, or a source like the old one, change little.

All inputs serve both to fit and, through their out-of-fold scores, to certify thresholds. Those scores stand for the
final model's scores of new inputs, so each comes from a fit that leaves out as little as is affordable.
"""

from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import expit

from neuroprofile.arrays import Array, require_finite
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.error_model.cross_fitting import cross_fit_ood_regression, group_folds
from neuroprofile.detectors.error_model.encoding import Encoding
from neuroprofile.detectors.error_model.features import by_name, feature_matrix, feature_names
from neuroprofile.detectors.error_model.fitted import Fitted
from neuroprofile.detectors.error_model.fitting import MAX_OOD_INPUTS, validation_table
from neuroprofile.detectors.error_model.options import options_for
from neuroprofile.detectors.error_model.probes import ClassGaussians, Moments, ridge_share
from neuroprofile.detectors.error_model.regression import MAX_RISK, chance_of_either, probability
from neuroprofile.detectors.error_model.ridge_classifier import fit_ridge_classifier
from neuroprofile.detectors.error_model.source_probes import SourceProbes, mean_roots, nearest_class
from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores
from neuroprofile.detectors.log_odds import log_odds_against
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.trace import Trace

N_REGRESSION_FOLDS = 10
# A Mahalanobis distance grows quickly as the sample shrinks towards the dimension. So a fold leaves out only 2%.
N_GAUSSIAN_FOLDS = 50
# Of the Gaussian prior on a, b and c. The error rate may be quite another. That of the slopes was chosen by trial.
PRIOR_DEVIATION = np.array([3.0, 0.5, 0.5])


class Refitted(NamedTuple):
    """The result of `refit`.

    Attributes:
        fitted: the new error model. Its `held_out` has the labelled inputs' out-of-fold scores.
        old_risks: (inputs,), their risks under the error model that was given.
        mean_logits: (inputs, classes), centred and averaged over the test-time augmentations.
    """

    fitted: Fitted
    old_risks: np.ndarray
    mean_logits: np.ndarray


class _Observed(NamedTuple):
    """What the forward passes give of some inputs. Each has a row for each input."""

    features: np.ndarray  # those of the given error model
    roots: np.ndarray
    mean_logits: np.ndarray
    penultimate: np.ndarray  # that layer's mean embedding


def refit(old: Fitted, labelled: Split, trace: Trace, groups: np.ndarray, seed: int) -> Refitted:
    """Refit on checked inputs without duplicates. What an earlier refit has added to `old` is replaced.

    Args:
        old: the error model to start from.
        labelled: inputs of the new source.
        trace: that of those inputs as given.
        groups: (inputs,), numbered from 0. Inputs of one group are left out together.
        seed: seeds the folds and the synthetic out-of-distribution (OOD) inputs.
    """
    kind = old.encoder.kind.describing(labelled.images, fill=old.encoder.kind.fill)
    n_layers = len(old.encoder.embeddings)
    n_features = len(feature_names(n_layers))
    n_classes = old.encoder.signature.classes
    labels = labelled.labels
    predictions = trace.predictions
    wrong = predictions != labels
    observed = _observe(old, labelled.images, trace)
    features = observed.features[:, :n_features]
    folds = group_folds(groups, N_REGRESSION_FOLDS, seed)

    # The chance of an error. An earlier refit may have seen these same inputs, so its opinion is not used.
    first_weights = old.source.first_weights if old.source else old.error_weights
    first_weights = np.pad(first_weights, (0, 1 + n_features - len(first_weights)))
    widths = [*old.encoder.signature.layers.values(), old.encoder.signature.neurons]
    classifier = fit_ridge_classifier(observed.roots, widths, labels, groups, n_classes)
    opinions = np.column_stack(
        [
            first_weights[0] + features @ first_weights[1:],
            log_odds_against(classifier.out_of_fold, predictions),
        ]
    )
    error_probabilities = np.empty(len(labels))
    for fold in folds:
        error_probabilities[fold] = probability(_stacked(opinions[~fold], wrong[~fold]), opinions[fold])
    intercept, first_slope, source_slope = _stacked(opinions, wrong)
    error_weights = np.append(first_slope * first_weights, source_slope)
    error_weights[0] += intercept

    # The chance of an OOD input. To the first error model, the whole new source may look like one.
    ood_inputs = kind.ood_inputs(MAX_OOD_INPUTS, seed)
    ood_augmented = [old.encoder.of_inputs(ood_inputs, name) for name in old.augmentations]
    ood_features = feature_matrix(old.encoder.of_inputs(ood_inputs), ood_augmented, old.probes)
    ood_weights, ood_probabilities = cross_fit_ood_regression(
        features,
        ood_features,
        folds,
        np.ones(len(labels), bool),
        feature_names(n_layers),
        options_for(kind.name),
    )

    gaussians, distances = _cross_fit_gaussians(observed.penultimate, labels, groups, n_classes, seed)
    distance_std = max(distances.std(), 1e-6)
    scores = RiskScores(
        risks=chance_of_either(error_probabilities, ood_probabilities),
        unfamiliarity=(distances - distances.mean()) / distance_std,
        predictions=predictions,
    )
    for rows in trace.signature.batches(labelled.images.shape):
        scores.risks[rows][kind.are_blank(labelled.images[rows])] = MAX_RISK

    own_log_odds = by_name(features, n_layers)["own_log_odds"]
    fitted = old._replace(
        encoder=old.encoder._replace(kind=kind),
        error_weights=error_weights,
        ood_weights=ood_weights,
        clean_distance=np.array([distances.mean(), distance_std]),
        held_out=HeldOutRecord.of(scores, labels, groups),
        validation=validation_table(
            np.full(len(labels), UNCHANGED), wrong, error_probabilities, own_log_odds
        ),
        fallback="",
        source=SourceProbes(classifier=classifier.weights, gaussians=gaussians, first_weights=first_weights),
    )
    old_risks = old.scores(observed.features, predictions).risks
    return Refitted(fitted=fitted, old_risks=old_risks, mean_logits=observed.mean_logits)


def _observe(old: Fitted, inputs: Array, trace: Trace) -> _Observed:
    """Trace the inputs under each of the error model's augmentations, a batch at a time."""
    encoder = old.encoder
    parts = []
    for rows in encoder.signature.batches(inputs.shape):
        batch = inputs[rows]
        require_finite(batch, "The inputs", rows.start)
        traces = [trace[rows]]
        traces += [encoder.net.trace(encoder.kind.augmented(batch, name)) for name in old.augmentations]
        encodings = [encoder.of_trace(each, rows.start) for each in traces]
        mean = Encoding.mean(encodings)
        part = _Observed(
            features=old.features(encodings, traces),
            roots=mean_roots(encoder, traces, len(batch)),
            mean_logits=mean.logits,
            penultimate=mean.embeddings[:, -encoder.widths[-1] :],
        )
        parts.append(part)
    return _Observed(*map(np.concatenate, zip(*parts, strict=True)))


def _stacked(opinions: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """The maximum a posteriori a, b and c, from two log odds (inputs, 2). Neither may count in reverse."""
    # Centred, or a sample with hardly any errors would raise the slopes only to lower all risks.
    centre = opinions.mean(axis=0)
    design = np.column_stack([np.ones(len(opinions)), opinions - centre])
    prior_mean = np.array([centre[0], 1.0, 0.0])  # which gives back the first log odds

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = design @ weights
        departure = (weights - prior_mean) / PRIOR_DEVIATION
        loss = (np.logaddexp(0, log_odds) - wrong * log_odds).sum() + departure @ departure / 2
        return loss, design.T @ (expit(log_odds) - wrong) + departure / PRIOR_DEVIATION

    bounds = [(None, None), (0, None), (0, None)]
    weights = scipy.optimize.minimize(loss_and_gradient, prior_mean, jac=True, bounds=bounds).x
    return np.append(weights[0] - centre @ weights[1:], weights[1:])


def _cross_fit_gaussians(
    embeddings: np.ndarray, labels: np.ndarray, groups: np.ndarray, n_classes: int, seed: int
) -> tuple[ClassGaussians, np.ndarray]:
    """The class Gaussians of all inputs, and each input's `nearest_class` under those of the other folds."""
    embeddings = embeddings.astype(float)
    ridge = ridge_share(embeddings.shape[1], len(labels))
    total = Moments.of(embeddings, labels, n_classes)
    distances = np.empty(len(labels))
    for fold in group_folds(groups, N_GAUSSIAN_FOLDS, seed):
        others = Moments(*map(np.subtract, total, Moments.of(embeddings[fold], labels[fold], n_classes)))
        distances[fold] = nearest_class(ClassGaussians.fit(others, ridge), embeddings[fold])
    return ClassGaussians.fit(total, ridge), distances
