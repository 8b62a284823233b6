import numpy as np
import pytest
from sklearn.linear_model import Ridge

from neuroprofile.detectors.error_model import ridge_classifier


def test_it_equals_a_ridge_regression_that_is_fitted_again_without_each_group(monkeypatch):
    monkeypatch.setattr(ridge_classifier, "PENALTIES", np.array([0.1]))
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=40)
    values = 5 + rng.normal(size=(40, 60)) + rng.normal(size=(3, 60))[labels]
    groups = np.append(np.arange(10), 10 + np.arange(30) // 5)
    fitted = ridge_classifier.fit_ridge_classifier(values, [60], labels, groups, n_classes=4)

    design = (values - values.mean(axis=0)) / np.sqrt(values.var(axis=0).mean())
    design = np.column_stack([design, np.full(40, np.sqrt(60))])
    targets = np.eye(4)[labels]
    ridge = Ridge(alpha=0.1 * 60, fit_intercept=False)
    in_sample = ridge.fit(design, targets).predict(design)
    logits = values @ fitted.weights[:-1] + fitted.weights[-1]
    sharpness = logits[0].max() / in_sample[0].max()
    assert logits / sharpness == pytest.approx(in_sample, abs=1e-4)
    for group in np.unique(groups):
        own = groups == group
        expected = ridge.fit(design[~own], targets[~own]).predict(design[own])
        assert fitted.out_of_fold[own] / sharpness == pytest.approx(expected, abs=1e-4)
