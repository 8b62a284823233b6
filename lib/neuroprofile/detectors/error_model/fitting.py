"""Fitting an error model: choose the augmentations, validate the risk against plain confidence, and fit on all."""

import numpy as np
import pandas as pd
import scipy
from scipy.special import log_softmax

from neuroprofile.changes.kinds import AS_GIVEN
from neuroprofile.detectors.error_model.cross_fitting import CrossFit
from neuroprofile.detectors.error_model.examples import Examples
from neuroprofile.detectors.error_model.features import by_name, feature_matrix
from neuroprofile.detectors.error_model.fitted import Fitted
from neuroprofile.detectors.error_model.regression import chance_of_either
from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores
from neuroprofile.detectors.shift import FEWEST_WRONG, with_validation
from neuroprofile.stats.detection import auroc
from neuroprofile.stats.robustness import UNCHANGED

MAX_OOD_INPUTS = 200  # synthetic ones, which is plenty for a regression on a few dozen features
# A cap on the clean examples' say in the fallback, since there may be far more of them than of any family's copies.
# It is a share of the total weight of all rows of the validation table, taken before the cap.
MAX_CLEAN_VALIDATION_WEIGHT = 0.25
LOG_SHARPNESS_BOUNDS = (-3, 4)  # of the factor on standardised logits, from 0.05 to 55


def fit_and_validate(
    held_out: Examples, training: Examples | None, max_augmentations: int, seed: int
) -> Fitted:
    """Fit an error model, or only calibrate the network's confidence if the learnt risk does not beat that.

    The validation imitates a corruption that the model has never met: each family's copies are scored by a fit
    without that family, and without the inputs that they were made from. It judges the chance of an error alone, before
    that of an OOD input is added. The fallback likewise replaces only the chance of an error.

    Args:
        held_out: examples made from inputs that the network was not trained on.
        training: examples made from its training inputs, which improve the probes.
        max_augmentations: the most extra forward passes that scoring an input may cost.
        seed: seeds the folds and the synthetic out-of-distribution (OOD) inputs.
    """
    encoder = held_out.encoder
    n_layers = len(encoder.embeddings)
    families = [name for name in dict.fromkeys(held_out.families.tolist()) if name != UNCHANGED]
    everything = np.ones(len(held_out.labels), bool)

    augmentations = _choose_augmentations(held_out, max_augmentations)
    folds = CrossFit(held_out, training, augmentations, seed)
    features = folds.features()
    error_probabilities = folds.error_probabilities(features, everything)
    for name in families:
        in_family = held_out.families == name
        unseen = folds.error_probabilities(folds.features(without=name), ~in_family)
        error_probabilities[in_family] = unseen[in_family]

    own_log_odds = by_name(features, n_layers)["own_log_odds"]
    validation = validation_table(held_out.families, folds.wrong, error_probabilities, own_log_odds)
    fallback = _reason_to_fall_back(validation, n_wrong=len(np.unique(held_out.originals[folds.wrong])))
    if fallback:
        # Platt scaling on the clean inputs. Without augmentations, the first feature equals own_log_odds.
        augmentations = []
        error_weights = folds.error_weights(own_log_odds[:, None], held_out.is_clean)
        error_probabilities = folds.error_probabilities(own_log_odds[:, None], held_out.is_clean)
        folds = CrossFit(held_out, training, augmentations, seed)
        features = folds.features()
    else:
        error_weights = folds.error_weights(features, everything)

    probes = folds.probes()
    ood_inputs = encoder.kind.ood_inputs(MAX_OOD_INPUTS, seed)
    ood_augmented = [encoder.of_inputs(ood_inputs, name) for name in augmentations]
    ood_features = feature_matrix(encoder.of_inputs(ood_inputs), ood_augmented, probes)
    ood_weights, ood_probabilities = folds.ood_regression(features, ood_features)

    distances = by_name(features, n_layers)["penultimate_mahalanobis"]
    mean_distance = distances[held_out.is_clean].mean()
    distance_std = max(distances[held_out.is_clean].std(), 1e-6)
    scores = RiskScores(
        risks=chance_of_either(error_probabilities, ood_probabilities),
        unfamiliarity=(distances - mean_distance) / distance_std,
        predictions=folds.predictions,
    )
    mildest_first = np.argsort(held_out.strengths, kind="stable")
    rows_by_family = [mildest_first[held_out.families[mildest_first] == name] for name in families]
    record = HeldOutRecord.of(
        scores.some(held_out.is_clean), held_out.labels[held_out.is_clean], held_out.groups
    )
    return Fitted(
        encoder=encoder,
        augmentations=augmentations,
        probes=probes,
        error_weights=error_weights,
        ood_weights=ood_weights,
        clean_distance=np.array([mean_distance, distance_std]),
        held_out=with_validation(record, scores, folds.wrong, rows_by_family),
        validation=validation,
        fallback=fallback,
    )


def _choose_augmentations(examples: Examples, most: int) -> list[str]:
    """Greedy forward selection: add the augmentation that most improves the averaged logits, while one does."""
    labels = examples.labels[examples.in_sample]
    chosen: list[str] = []
    while len(chosen) < most:
        total = np.sum([examples.sample_encoding(name).logits for name in (AS_GIVEN, *chosen)], axis=0)
        losses = {
            name: _calibrated_loss(total + examples.sample_encoding(name).logits, labels)
            for name in examples.encoder.kind.augmentations
            if name not in chosen
        }
        if not losses or min(losses.values()) >= _calibrated_loss(total, labels):
            break
        chosen.append(min(losses, key=losses.__getitem__))
    return chosen


def _calibrated_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """The cross-entropy at the best temperature, so that an augmentation gains nothing by only softening the logits."""
    logits = logits / (logits.std(axis=1).mean() or 1)

    def loss(log_sharpness: float) -> float:
        log_probabilities = log_softmax(logits * np.exp(log_sharpness), axis=1)
        return float(-log_probabilities[np.arange(len(labels)), labels].mean())

    return float(
        scipy.optimize.minimize_scalar(loss, bounds=LOG_SHARPNESS_BOUNDS, options={"xatol": 0.02}).fun
    )


def validation_table(
    families: np.ndarray, wrong: np.ndarray, risks: np.ndarray, own_log_odds: np.ndarray
) -> pd.DataFrame:
    """For the clean examples and then each family: how well the risk and plain confidence rank the errors."""
    table = []
    for name in dict.fromkeys(families.tolist()):
        rows = families == name
        table.append(
            {
                "change": name,
                "n": int(rows.sum()),
                "wrong": wrong[rows].mean(),
                "mean_risk": risks[rows].mean(),
                "auroc": auroc(risks[rows & ~wrong], risks[rows & wrong]),
                "confidence_auroc": auroc(own_log_odds[rows & ~wrong], own_log_odds[rows & wrong]),
            }
        )
    return pd.DataFrame(table)


def _reason_to_fall_back(validation: pd.DataFrame, n_wrong: int) -> str:
    """Why the learnt risk is not to be used, or "". `n_wrong` counts the inputs with an error, in them or a copy."""
    if n_wrong < FEWEST_WRONG:
        return f"Only {n_wrong} of the inputs that it learns from are misclassified, with or without a transformation"
    gains = validation.auroc - validation.confidence_auroc
    if gains.isna().all():
        return "No set of examples has both correct and wrong predictions"
    # An AUROC from few errors, or from few correct predictions, counts for little.
    weights = validation.n * validation.wrong * (1 - validation.wrong)
    weights[0] = min(
        weights[0], MAX_CLEAN_VALIDATION_WEIGHT * weights.sum()
    )  # the first row is of the clean examples
    mean_gain = (gains * weights).sum() / weights.sum()
    if mean_gain > 0:
        return ""
    return f"In validation, a learned risk detected errors no better: its AUROC was lower by {-mean_gain:.3f}"
