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
    assert safe_threshold(scores, none, 0.1, scores % 29) == 289
    assert safe_threshold(scores, none, 0.1, scores % 28) is None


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
