import copy

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from neuroprofile import Monitor, Trace
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.tuning import fit_weights, tuning_set
from neuroprofile.images.kind import Images
from neuroprofile.study.builtin import load_digits

TRAIN, TEST = load_digits()
TUNE, CALIBRATE, JUDGE = (np.arange(len(TEST.labels)) % 3 == k for k in range(3))


class Network:
    """Random features under a least-squares head."""

    def __init__(self):
        self.weights = np.random.default_rng(0).normal(size=(64, 96)) / 40
        self.head = 10 * np.linalg.lstsq(self.hidden(TRAIN.images), np.eye(10)[TRAIN.labels])[0]

    def hidden(self, images):
        return np.maximum(np.reshape(images[:], (-1, 64)) @ self.weights, 0)

    def trace(self, images):
        return Trace(hidden := self.hidden(images), hidden @ self.head)


NET = Network()
HELD, JUDGED = NET.trace(TEST.images[CALIBRATE]), NET.trace(TEST.images[JUDGE])


@pytest.fixture(scope="module")
def fixed():
    return Monitor().fit(NET.trace(TRAIN.images), TRAIN.labels)


@pytest.fixture
def tuned(fixed):
    return copy.copy(fixed).tune(NET, TEST.images[TUNE], TEST.labels[TUNE])


@pytest.mark.parametrize("telling", range(6))
def test_the_weight_goes_to_the_term_that_tells_and_none_is_negative(telling):
    generator = np.random.default_rng(telling)
    wrong, terms = np.arange(2000) >= 1000, generator.normal(size=(2000, 6))
    terms[wrong, telling] += 3
    terms[wrong, telling - 1] -= 3
    weights = fit_weights(terms, np.where(wrong, "changed", "unchanged"), wrong)
    scores = np.logaddexp(*(terms @ weights[:, :-1].T + weights[:, -1]).T)
    assert (weights[:, :-1] >= 0).all() and weights[:, :-1].sum(axis=0).argmax() == telling
    assert roc_auc_score(wrong, scores) == pytest.approx(roc_auc_score(wrong, terms[:, telling]), abs=0.005)


def test_a_tuned_monitor_notices_kinds_that_it_never_met(tuned):
    noise = np.random.default_rng(1).integers(17, size=(200, 8, 8, 1))
    for images, least in ((noise, 0.99), (np.rot90(TEST.images[JUDGE], axes=(1, 2)), 0.95)):
        scores = np.append(tuned.score(JUDGED), tuned.score(NET.trace(images)))
        assert roc_auc_score(np.arange(len(scores)) >= len(JUDGED), scores) > least


def test_a_torn_image_has_its_quarters_swapped_and_no_label():
    examples = tuning_set(Images, Split(TEST.images[:20], TEST.labels[:20], np.arange(20)), 0)
    torn = examples.images[np.flatnonzero(examples.kinds == "torn")]
    assert np.array_equal(torn[:, :4, :4], TEST.images[:20, 4:, 4:])
    assert np.array_equal(examples.labels < 0, np.isin(examples.kinds, ["torn", "blotches"]))


def test_tuning_drops_the_calibration_and_leaves_the_novelty(fixed):
    monitor = copy.copy(fixed).calibrate(HELD, min_class_size=1)
    monitor.tune(NET, TEST.images[TUNE], TEST.labels[TUNE])
    assert np.array_equal(monitor.parts(JUDGED), fixed.parts(JUDGED))
    with pytest.raises(ValueError, match="not calibrated"):
        monitor.p_value(JUDGED)


def test_logits_over_views_are_ranked_among_their_like_also_after_saving(tuned, tmp_path):
    tuned.calibrate(HELD, min_class_size=1, viewed=HELD.logits / 2).save(tmp_path / "monitor.npz")
    for monitor in (tuned, Monitor.load(tmp_path / "monitor.npz")):
        for share, viewed in ((1, None), (0.5, JUDGED.logits / 2)):
            held, own = (tuned.score(each, share * each.logits) for each in (HELD, JUDGED))
            peers = HELD.predictions == JUDGED.predictions[:, None]
            expected = (1 + (peers & (held >= own[:, None])).sum(axis=1)) / (1 + peers.sum(axis=1))
            assert monitor.assess(JUDGED, viewed)[0] == pytest.approx(expected)


def test_no_training_row_is_stored_as_a_prototype(fixed, tmp_path):
    fixed.save(tmp_path / "monitor.npz")
    with np.load(tmp_path / "monitor.npz") as stored:
        lengths = [np.linalg.norm(stored[f"prototypes_{k}"], axis=1) for k in range(10)]
    assert 0.5 < np.concatenate(lengths).min() <= np.concatenate(lengths).max() < 0.9999


@pytest.mark.parametrize(("count", "cause"), [(0, "no held-out inputs"), (5, "gets none")])
def test_images_that_show_nothing_usual_are_refused(fixed, count, cause):
    images = TEST.images[:count]
    with pytest.raises(ValueError, match=cause):
        copy.copy(fixed).tune(NET, images, (NET.trace(images).predictions + 1) % 10)
