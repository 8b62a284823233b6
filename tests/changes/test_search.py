import numpy as np
import pandas as pd
import pytest

from neuroprofile import Combination, Perturbation, Rotation, Scaling, Translation, find_failures, transform
from neuroprofile.changes.search import search, search_past

COLUMNS = ["source", "label", "prediction", "rotate", "shift_x", "shift_y", "scale_x", "scale_y"]
FAMILIES = [
    Rotation(),
    Rotation(limit=350, step=10, direction="ccw"),
    Translation(limit=2),
    Scaling(),
    Combination(budget=30),
]


def changed(images, row):
    return transform(
        images, rotate=row.rotate, shift=(row.shift_x, row.shift_y), scale=(row.scale_x, row.scale_y)
    )


def brute_force(net, images, labels, family):
    """Every change on every image, then each image's first failure."""
    changes = list(family.grid(images.shape[1:]).itertuples(index=False))
    predictions = np.array([net.trace(changed(images, change)).predictions for change in changes])
    rows = []
    for source, (label, before) in enumerate(zip(labels, net.trace(images).predictions, strict=True)):
        wrong = np.flatnonzero(predictions[:, source] != label)
        if before == label and len(wrong):
            rows.append((source, label, predictions[wrong[0], source], *changes[wrong[0]][:5]))
    return pd.DataFrame(rows, columns=COLUMNS)


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_the_exact_search_equals_brute_force(toy, family, monkeypatch):
    monkeypatch.setattr("neuroprofile.changes.search.VALUES_IN_A_CHUNK", 120 * 25)
    expected = brute_force(*toy, family)
    assert len(expected) > 10 and 0 not in expected.source.to_numpy()
    pd.testing.assert_frame_equal(find_failures(*toy, family), expected)


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_the_approximate_search_says_so_and_finds_real_failures(toy, toy_split, family, monkeypatch):
    monkeypatch.setattr("neuroprofile.changes.grid_search.VALUES_IN_A_CALL", 1)
    net, images, labels = toy
    start = net.seen
    exact = search(net, toy_split, family, fill=0).table.set_index("source")
    middle = net.seen
    found = search(net, toy_split, family, fill=0, approximate=True)
    if len(family.grid(images.shape[1:])) > 40:
        assert net.seen - middle < (middle - start) * 0.7
    assert len(found.table) >= 0.9 * len(exact)
    assert (net.trace(found.images).predictions != labels[found.table.source]).all()
    assert (found.table.strength.to_numpy() >= exact.strength[found.table.source].to_numpy()).all()
    assert find_failures(*toy, family, approximate=True).attrs["approximate"]


@pytest.mark.parametrize("approximate", [False, True])
def test_known_logits_spare_the_pass_over_the_unchanged_images(toy, toy_split, approximate, monkeypatch):
    monkeypatch.setattr("neuroprofile.changes.search.VALUES_IN_A_CHUNK", 120 * 25)
    net, images, _ = toy
    logits, tables, traced = net.trace(images).logits, [], []
    for known in (None, logits):
        start = net.seen
        tables.append(search(net, toy_split, Rotation(), fill=0, approximate=approximate, logits=known).table)
        traced.append(net.seen - start)
    pd.testing.assert_frame_equal(*tables)
    assert traced[0] - traced[1] == len(images)


def test_the_search_past_detectors_equals_a_plain_loop(toy, toy_split):
    (net, images, labels), family = toy, Combination(budget=25)
    flaggers = {
        "none": None,
        "doubt": lambda trace: trace.logit_gap < 0.5,
        "always": lambda trace: np.ones(len(trace), bool),
    }
    expected = {}
    for change in family.grid(images.shape[1:]).itertuples():
        trace = net.trace(changed(images[1:], change))
        for source in 1 + np.flatnonzero((trace.predictions != labels[1:]) & (trace.logit_gap >= 0.5)):
            expected.setdefault(source, change.strength)
    found = search_past(flaggers, net, toy_split, family, fill=0)
    assert len(expected) > 10 and found["doubt"].table.set_index("source").strength.to_dict() == expected
    assert found["always"].table.empty
    pd.testing.assert_frame_equal(found["none"].table[COLUMNS], brute_force(*toy, family))


def test_failure_curves_count_each_image_from_its_mildest_failure(toy, toy_split):
    found = search(toy[0], toy_split, Rotation(step=10), fill=0)
    expected = brute_force(*toy, Rotation(step=10))
    curves = found.curves().set_index(["class", "strength"]).failure_rate
    assert curves.index.tolist() == [(k, angle) for k in (-1, 0, 1, 2) for angle in (0, 10, 20, 30)]
    for (k, angle), rate in curves.items():
        members = np.flatnonzero((toy[2] == k) | (k == -1))
        assert rate == np.isin(members, expected.source[expected.rotate.abs() <= angle]).mean()


@pytest.mark.parametrize("keep_images", [True, False])
def test_failing_images_are_the_changes_that_the_table_names(toy, toy_split, keep_images):
    found = search(toy[0], toy_split[20:], Combination(budget=20), fill=0, keep_images=keep_images)
    assert len(found.table) > 10
    for image, row in zip(found.images[:], found.table.itertuples(), strict=True):
        assert np.array_equal(image, changed(toy[1][[row.source]], row)[0])
    assert (
        Combination(budget=20).grid((12, 10, 1)).rotate[found.steps].tolist() == found.table.rotate.tolist()
    )


def test_grids_run_from_the_mildest_change_with_positive_first():
    shape = (28, 28, 1)
    assert Rotation(limit=2).grid(shape).rotate.tolist() == [1, -1, 2, -2]
    assert Rotation(limit=350, step=10, direction="cw").grid(shape).rotate.tolist() == list(
        range(-10, -351, -10)
    )
    shifts = Translation().grid(shape)
    assert shifts[["shift_x", "shift_y"]][:5].to_numpy().tolist() == [
        [1, 0],
        [0, 1],
        [0, -1],
        [-1, 0],
        [1, 1],
    ]
    assert shifts.strength.to_numpy() == pytest.approx(np.hypot(shifts.shift_x, shifts.shift_y))
    scales = Scaling().grid(shape)
    assert (len(shifts), len(scales)) == (48, 80)
    assert scales.iloc[0][["scale_x", "scale_y", "strength"]].tolist() == pytest.approx([1.05, 1, 0.05 * 7])


def test_the_default_shift_grows_with_the_image():
    grid = Translation().grid((28, 224, 3))
    assert (grid.shift_x.max(), grid.shift_y.max(), len(grid)) == (24, 3, 48)
    assert Translation(limit=20).grid((224, 224, 3)).shift_x.max() == 20


def test_a_combination_is_a_seeded_budget():
    first, again, other = (Combination(budget=50, seed=seed).grid((28, 28, 1)) for seed in (0, 0, 1))
    assert first.equals(again) and not first.equals(other)
    assert len(first.drop_duplicates()) == 50 and first.strength.is_monotonic_increasing


def test_a_function_of_your_own_is_searched_by_strength(toy):
    net, images, labels = toy
    before = images.copy()

    def brighten_top(batch, strength):
        batch[:, :4] += strength
        return batch

    found = find_failures(net, images, labels, Perturbation(brighten_top, [-200, 200, 50, -50]))
    expected = {}
    for strength in (-200, 200, -50, 50):
        wrong = net.trace(brighten_top(images.astype(float), strength)).predictions != labels
        expected |= dict.fromkeys(np.flatnonzero(wrong[1:]) + 1, strength)
    assert expected and dict(zip(found.source, found.strength, strict=True)) == expected
    assert np.array_equal(images, before)


def test_no_images_give_an_empty_table(toy):
    net, images, labels = toy
    assert find_failures(net, images[:0], labels[:0], Rotation()).columns.tolist() == COLUMNS


def test_bad_input_names_its_cause(toy):
    net, images, labels = toy
    for call, message in [
        (lambda: find_failures(net, images, labels + 1, Rotation()), "0 to 2"),
        (lambda: find_failures(net, images, labels.astype(str), Rotation()), "output indices"),
        (lambda: find_failures(object(), images, labels, Rotation()), "trace"),
        (lambda: find_failures(net, images, labels, Rotation), "such as Rotation"),
        (lambda: find_failures(*toy, Perturbation(lambda batch, _: batch[:, 1:], [1])), "keep their shape"),
        (lambda: Rotation(step=0), "step must be"),
        (lambda: Rotation(direction="left"), "both, ccw, cw"),
        (lambda: Rotation(step=1e-9).grid((28, 28)), "larger step"),
        (lambda: Perturbation(np.add, []), "at least one number"),
        (lambda: Scaling(low=1.2, high=0.8), "No factor"),
        (lambda: Translation(limit=1, step=2), "step must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
