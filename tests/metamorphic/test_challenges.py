import numpy as np
import pytest

from neuroprofile import Combination, Rotation, Translation, find_failures, transform
from neuroprofile.arrays import ValueRange
from neuroprofile.metamorphic import challenges, sampling
from neuroprofile.metamorphic.evasion import unflagged_failures
from neuroprofile.metamorphic.pixel_changes import GradientAttack, PixelNoise

BYTES = ValueRange(0, 255, True)


def test_the_parts_split_every_row_once():
    parts = challenges.split_parts(1000, seed=0)
    assert [len(rows) for rows in parts.values()] == [200, 400, 400]
    assert sorted(np.concatenate(list(parts.values()))) == list(range(1000))
    assert not np.array_equal(parts["design"], challenges.split_parts(1000, seed=1)["design"])


def test_each_set_holds_what_its_name_says(toy):
    net, images, labels = toy
    rows, trace = challenges.derive_challenges(
        *toy, Rotation(step=10), {"translation": Translation()}, BYTES, seed=0
    )
    wrong = trace.predictions != labels[rows.source]
    share_wrong = rows.assign(wrong=wrong).groupby("set").wrong.mean().drop("noise")
    assert share_wrong.to_dict() == {
        name: float(name not in ("ordinary", "rotation_survivors")) for name in share_wrong.index
    }
    sources = rows.groupby("set").source.apply(list)
    assert sources["errors"] == [0] and max(sources["noise"]) < 0
    assert (
        sources["rotation_smallest"] == find_failures(net, images, labels, Rotation(step=10)).source.tolist()
    )
    assert len(sources["rotation_matched"]) == len(sources["rotation_survivors"]) > 10
    assert (trace[(rows["set"] == "rotation_confident").to_numpy()].probabilities.max(axis=1) > 0.9).all()


def test_evasion_equals_a_plain_loop(toy):
    net, images, labels = toy[0], toy[1][1:], toy[2][1:]
    family = Combination(budget=25)
    flaggers = {
        "doubt": lambda trace: trace.logit_gap < 0.5,
        "always": lambda trace: np.ones(len(trace), bool),
    }
    expected = {}
    for change in family.grid(images.shape[1:]).itertuples():
        trace = net.trace(transform(images, rotate=change.rotate, shift=change[2:4], scale=change[4:6]))
        for source in np.flatnonzero((trace.predictions != labels) & (trace.logit_gap >= 0.5)):
            expected.setdefault(("doubt", source), change.strength)
    found = unflagged_failures(net, images, labels, family, flaggers, fill=0)
    assert len(expected) > 10 and found.set_index(["detector", "source"]).strength.to_dict() == expected


def test_pixel_noise_keeps_its_bound_and_the_range(toy):
    _, images, labels = toy
    noisy = sampling.apply_steps(PixelNoise([0.5], BYTES, seed=0), images, labels, np.zeros(80, int), 0)
    norms = np.linalg.norm((noisy - images).reshape(80, -1), axis=1) / 255
    assert norms.min() > 0.3 and norms.max() <= 0.5 + 1e-6 and noisy.min() >= 0 and noisy.max() <= 255


@pytest.mark.parametrize("steps", [1, 5])
def test_an_attack_on_a_linear_loss_ends_in_the_corner_of_its_box(steps):
    images = np.array([[[[100], [250], [3], [7]]]], np.uint8)
    attack = GradientAttack(lambda batch, _: np.reshape([2, 1, -1, 0], batch.shape), [10 / 255], BYTES, steps)
    assert sampling.apply_steps(attack, images, np.zeros(1), np.zeros(1, int), 0).ravel() == pytest.approx(
        [110, 255, 0, 7]
    )


def test_there_and_back_undoes_a_quarter_turn_and_blurs_otherwise():
    image = np.random.default_rng(0).random((1, 9, 9, 1), np.float32)
    control = sampling.ThereAndBack(Rotation(limit=90, step=45), fill=0)
    assert np.array_equal(control.function(image, 90), image)
    assert control.function(image, 45)[0, 3:6, 3:6].std() < 0.7 * image[0, 3:6, 3:6].std()
    assert control.function(np.ones((1, 9, 20, 1), np.float32), 45).min() > 0.4


def test_survivors_meet_the_changes_asked_for_and_stay_right(toy):
    net, images, labels = toy
    rows, steps, trace = sampling.survivors(*toy, Rotation(), np.repeat([0, 40], 100), 0, seed=0)
    assert np.bincount(steps)[[0, 40]].min() > 90
    assert np.array_equal(trace.predictions, labels[rows])
    assert np.array_equal(
        trace.logits[steps == 0].round(6),
        net.trace(transform(images[rows[steps == 0]], rotate=1)).logits.round(6),
    )


def test_augmented_batches_keep_each_image_with_its_label():
    labels = np.arange(20)
    images = np.broadcast_to(labels[:, None, None, None], (20, 9, 9, 1))
    changed = sampling.randomly_changed(
        sampling.drawn_from(images, labels, 0), [Rotation().grid((9, 9))], 0, seed=0
    )
    batch, truth = next(sampling.side_by_side(sampling.drawn_from(images, labels, 1), changed))
    assert batch[:, 4, 4, 0] == pytest.approx(truth)
    assert (
        np.array_equal(batch[:64, 0, 0, 0], truth[:64]) and batch[64:, 0, 0, 0].sum() < 0.9 * truth[64:].sum()
    )
