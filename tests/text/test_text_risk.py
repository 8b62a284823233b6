"""The error model's regressions for texts, which use fewer features than those for images."""

import numpy as np
import pytest
from tiny_text import sentences, tiny_sentiment

from neuroprofile import Classifier, ErrorModel
from neuroprofile.detectors.error_model.cross_fitting import cross_fit_ood_regression, group_folds
from neuroprofile.detectors.error_model.options import RegressionOptions


def test_each_regression_gives_weight_only_to_its_features():
    errors = ErrorModel(Classifier(tiny_sentiment()), size=300).fit(*sentences(300, seed=3))
    assert errors.fallback_ is None
    names = np.array(errors.fitted_.feature_names)
    assert names[errors.fitted_.error_weights[1:] == 0].tolist() == ["lda_log_odds"]
    assert names[errors.fitted_.ood_weights[1:] != 0].tolist() == [
        "predicted_logit",
        "penultimate_mahalanobis",
    ]


@pytest.mark.parametrize("copies_count", [False, True])
def test_copies_that_look_out_of_distribution_hide_it_only_if_they_are_learnt_from(copies_count):
    generator = np.random.default_rng(0)
    is_clean = np.arange(1000) < 250
    features = generator.normal(np.where(is_clean, 0, 8))[:, None]
    ood_features = generator.normal(8, size=(200, 1))
    folds = group_folds(np.arange(1000), 4, seed=0)
    options = RegressionOptions(ood_against_copies=copies_count)
    _, probabilities = cross_fit_ood_regression(
        features, ood_features, folds, is_clean, ["distance"], options
    )
    assert np.median(probabilities[~is_clean]) == pytest.approx(0 if copies_count else 1, abs=0.1)
    assert np.median(probabilities[is_clean]) < 0.001
