import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from sklearn.metrics import average_precision_score

from neuroprofile.stats.acceptance import safe_threshold
from neuroprofile.stats.estimates import share
from neuroprofile.stats.label_noise import doubtful_labels
from neuroprofile.stats.slices import candidates, weak_spots

GENERATOR = np.random.default_rng(0)
TRAITS = pd.DataFrame(GENERATOR.random((600, 2)), columns=["brightness", "contrast"])
FINDING = np.arange(600) % 2 == 0


@pytest.fixture(scope="module")
def masks():
    return [*candidates(TRAITS, GENERATOR.normal(size=(600, 4)), FINDING, 0)]


def spots(masks, error_rates, seed=0, labels=0):
    right = np.random.default_rng(seed).random(600) > error_rates
    return weak_spots(pd.DataFrame({"right": right, "label": labels, "group": range(600)}), masks, FINDING)[0]


def test_a_planted_weak_spot_is_found(masks):
    found = spots(masks, np.where(TRAITS.brightness < 0.25, 0.6, 0.1))
    assert found[["trait", "side"]].values.tolist() == [["brightness", "under"]]
    assert found.limit[0] == pytest.approx(0.25, abs=0.05) and found.accuracy[0] == pytest.approx(
        0.4, abs=0.15
    )


def test_chance_and_a_weak_class_are_no_weak_spots(masks):
    assert sum(len(spots(masks, 0.2, seed)) > 0 for seed in range(20)) <= 1
    dark = (TRAITS.brightness < 0.25).to_numpy()
    assert spots(masks, np.where(dark, 0.6, 0.1), labels=dark).empty


def test_a_group_counts_as_one():
    flags = np.arange(20) < 15
    assert share(flags.repeat(7), np.arange(20).repeat(7)) == share(flags)
    scores, none = np.arange(290), np.zeros(290, bool)  # 0.9^29 is the first power under 0.05
    assert safe_threshold(scores % 29, none, 0.1, scores % 29) == 28
    assert safe_threshold(scores % 28, none, 0.1, scores % 28) is None


@pytest.mark.parametrize(("share_large", "error_small", "error_large"), [(0.03, 0.012, 0.3), (0.5, 0.042, 0)])
def test_a_grouped_threshold_bounds_the_rate_that_weights_groups_equally(
    share_large, error_small, error_large
):
    assert (1 - share_large) * error_small + share_large * error_large > 0.02
    generator = np.random.default_rng(0)
    certified = 0
    for _ in range(400):
        is_large = generator.random(600) < share_large
        groups = np.repeat(np.arange(600), np.where(is_large, 30, 1))
        wrong = generator.random(len(groups)) < np.where(is_large, error_large, error_small)[groups]
        certified += safe_threshold(generator.random(len(groups)), wrong, 0.02, groups) is not None
    assert certified <= 0.05 * 400


def test_a_ceiling_does_not_change_the_weight_of_a_group():
    # Each of 100 large groups has one accepted image in 100, and it is right. The 100 small groups err in a tenth.
    groups = np.repeat(np.arange(200), [100] * 100 + [1] * 100)
    scores = np.append(np.tile([0.1] + [0.9] * 99, 100), [0.1] * 100)
    wrong = np.arange(len(groups)) >= len(groups) - 10
    assert safe_threshold(scores, wrong, 0.09, groups, at_most=0.5) is None
    assert safe_threshold(scores, wrong, 0.2, groups, at_most=0.5) == 0.1


@pytest.mark.parametrize("n_classes", [2, 10, 40])
def test_swapped_labels_rank_first_with_their_true_class(n_classes):
    generator = np.random.default_rng(0)
    true = generator.integers(n_classes, size=3000)
    logits = 3 * (generator.normal(size=(3000, n_classes)) + 3.5 * np.eye(n_classes)[true])
    labels = np.where(swapped := generator.random(3000) < 0.05, (true + 1) % n_classes, true)
    found, plain = doubtful_labels(logits, labels), -log_softmax(logits, axis=1)[range(3000), labels]
    assert average_precision_score(swapped, found.suspicion) > average_precision_score(swapped, plain) - 0.01
    assert (found.likelier == true)[swapped].mean() > 0.8
    assert found.suspicion.mean() == pytest.approx(0.05, abs=0.015)
