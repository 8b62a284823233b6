import math
import statistics
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroprofile import ProfileModel
from neuroprofile.arrays import Rows


def plain_distance(
    train, labels, row, k, c=1.0, floor=1e-45, normalization="class", spread="std", binning="floor"
):
    """Eq. 1 to 6, one neuron and one image at a time."""
    members = [
        [float(v) for v in profile] for profile, label in zip(train, labels, strict=True) if label == k
    ]
    total = len(members) if normalization == "class" else len(train) * len(set(labels))
    to_bin = math.floor if binning == "floor" else int
    distance = 0.0
    for neuron, value in enumerate(map(float, row)):
        seen = [profile[neuron] for profile in members]
        if min(seen) == max(seen):
            count = len(seen) if value == seen[0] else 0
        else:
            width = c * statistics.pstdev(seen) / (math.sqrt(len(seen)) if spread == "printed" else 1)
            count = Counter(to_bin(v / width) for v in seen)[to_bin(value / width)]
        distance -= math.log(count / total if count else floor)
    return distance


def sparse_profiles(seed, n=60, neurons=7, relu=True):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=(n, neurons)).astype(np.float32)
    values[:, 0] = 0
    return (np.maximum(values, 0) if relu else values), np.arange(n) % 3


def test_a_case_worked_by_hand():
    # Mean 2, std 2: three values in [0, 2), none in [2, 4), three in [4, 6).
    values = np.array([[0.0], [0.0], [4.0], [4.0], [0.0], [4.0]])
    model = ProfileModel(floor=1e-3).fit(values, [0] * 6)
    assert model.distance([[1.9], [2.0], [5.9], [6.0], [-0.1]], [0] * 5) == pytest.approx(
        -np.log([0.5, 1e-3, 0.5, 1e-3, 1e-3])
    )
    assert model.histogram(0, 0)[["left", "right", "count"]].to_numpy().tolist() == [
        [0, 2, 3],
        [2, 4, 0],
        [4, 6, 3],
    ]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    seed=st.integers(0, 999),
    relu=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "c": st.sampled_from([0.25, 1.0, 2.0]),
            "floor": st.sampled_from([1e-6, 1e-45]),
            "normalization": st.sampled_from(["class", "printed"]),
            "spread": st.sampled_from(["std", "printed"]),
            "binning": st.sampled_from(["floor", "truncate"]),
        }
    ),
)
def test_distances_equal_the_plain_loop(seed, relu, options):
    train, labels = sparse_profiles(seed, relu=relu)
    queries = np.vstack([train[:4], 2 * sparse_profiles(seed + 1, n=8, relu=relu)[0] + (seed % 2)])
    classes = np.arange(len(queries)) % 3
    model = ProfileModel(**options).fit(train, labels)
    expected = [
        plain_distance(train, labels, row, k, **options) for row, k in zip(queries, classes, strict=True)
    ]
    assert model.distance(queries, classes) == pytest.approx(expected, rel=1e-12)
    assert model.contributions(queries, classes).sum(axis=1) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("constant", [0.0, 0.1])
def test_a_constant_neuron_that_fires_costs_exactly_the_floor(constant):
    train, labels = sparse_profiles(0)
    train[:, 0] = constant
    fired = train[:1].copy()
    fired[0, 0] = 3
    model = ProfileModel().fit(train, labels)
    assert model.distance(fired, [0]) - model.distance(train[:1], [0]) == pytest.approx(-math.log(1e-45))
    assert model.empty_bins(np.vstack([fired, train[:1]]), [0, 0]).tolist() == [1, 0]
    lenient = ProfileModel(constant_neurons="ignore").fit(train, labels)
    assert lenient.distance(fired, [0]) == lenient.distance(train[:1], [0])


def test_leaving_one_out_takes_the_row_from_its_own_bin():
    values = np.array([[0.0]] * 4 + [[5.0]])
    model = ProfileModel(floor=1e-9).fit(values, [0] * 5)
    assert model.distance(values, [0] * 5, leave_one_out=True) == pytest.approx(-np.log([3 / 4] * 4 + [1e-9]))
    assert model.empty_bins(values, [0] * 5, leave_one_out=True).tolist() == [0, 0, 0, 0, 1]


def test_robust_widths_shrug_off_an_outlier():
    values = np.random.default_rng(0).normal(size=(1000, 1))
    values[0] = 300
    assert ProfileModel().fit(values, [0] * 1000).widths_[0, 0] > 9
    assert ProfileModel(spread="robust").fit(values, [0] * 1000).widths_[0, 0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "names", [[1, 2, 3], ["shirt", "bag", "coat"], np.array(["b", "a", "c"], dtype=object)]
)
def test_labels_of_any_kind_survive_saving(names, tmp_path):
    train, labels = sparse_profiles(1)
    named = np.asarray(names)[labels]
    ProfileModel(c=0.5).fit(train, named).save(tmp_path / "profiles")
    expected = ProfileModel(c=0.5).fit(train, labels).distance(train, labels)
    assert ProfileModel.load(tmp_path / "profiles").distance(train, named).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a * np.float32(1e30),
        lambda a: a.astype(np.float64) * 1e200,
        lambda a: -a,
        lambda a: a.astype(np.float16),
        lambda a: 1000 + 0.001 * a.astype(np.float64),
        lambda a: (a * 9).astype(np.int16),
    ],
)
def test_extreme_activations_give_right_answers_in_few_bins(change):
    plain, labels = sparse_profiles(2, relu=False)
    train = change(plain)
    queries = np.vstack([train[:3], np.full((1, 7), 1e30)])
    model = ProfileModel().fit(train, labels)
    assert model.distance(queries, [0] * 4) == pytest.approx(
        [plain_distance(train, labels, q, 0) for q in queries]
    )
    assert len(model.counts_) < 300


def test_rows_on_disk_are_read_in_batches(tmp_path):
    stored = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (40_000, 512))
    stored[:] = (
        np.random.default_rng(0).random(512, np.float32) * np.arange(40_000, dtype=np.float32)[:, None]
    )
    rows = np.arange(1, 40_000)
    ProfileModel().fit(stored[:9], rows[:9] % 2).distance(stored[:9], rows[:9] % 2)
    tracemalloc.start()
    model = ProfileModel().fit(Rows(stored, rows), rows % 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored.nbytes * 0.6
    assert model.widths_[1] == pytest.approx(stored[1::2].std(axis=0, dtype=np.float64))
    assert model.distance(stored, np.arange(40_000) % 2)[-1] == model.distance(stored[-1:], [1])[0]


def test_refitting_forgets_the_earlier_fit():
    (first, labels), (second, _) = sparse_profiles(3), sparse_profiles(4)
    model = ProfileModel().fit(first, labels)
    model.distance(first, labels)
    expected = ProfileModel().fit(second, labels).distance(first, labels)
    assert model.fit(second, labels).distance(first, labels).tolist() == expected.tolist()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_activations_name_the_first_row(bad):
    train, labels = sparse_profiles(0)
    model = ProfileModel().fit(train, labels)
    train[[5, 9], 2] = bad
    for call in (model.distance, model.contributions, ProfileModel().fit):
        with pytest.raises(ValueError, match="row 5"):
            call(train, labels)


def test_bad_input_names_its_cause():
    train, labels = sparse_profiles(0)
    model = ProfileModel().fit(train, labels)
    for call, message in [
        (lambda: model.distance(train[:1], [7]), "class 7"),
        (lambda: model.distance(train[:, :4], labels), "4 neurons.*fitted on 7"),
        (lambda: model.distance(train, labels[:5]), "one label for each of 60"),
        (lambda: ProfileModel().distance(train, labels), "not fitted"),
        (lambda: ProfileModel().fit(train[:2], [0, None]), "Row 1 has no label"),
        (lambda: ProfileModel(c=1e-12).fit(train, labels), "Raise c"),
        (lambda: ProfileModel(c=0), "c must be"),
        (lambda: ProfileModel(normalization="other"), "class, printed"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_loading_refuses_other_files_and_newer_versions(tmp_path):
    path = tmp_path / "profiles.npz"
    ProfileModel().fit(*sparse_profiles(0)).save(path)
    stored = dict(np.load(path))
    for arrays, message in [
        (stored | {"format_version": 99}, "version 99"),
        (stored | {"counts": stored["counts"][:-1]}, "damaged"),
        ({name: stored[name] for name in stored if name != "width"}, "lacks"),
        ({"x": np.zeros(3)}, "not a neuroprofile profiles file"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            ProfileModel.load(path)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ValueError, match="cannot be read"):
        ProfileModel.load(path)
