import numpy as np
import pandas as pd
import pytest
from scipy import stats

from neuroprofile.arrays import Rows
from neuroprofile.stats import by_class
from neuroprofile.stats.by_class import describe_neurons

pytestmark = pytest.mark.filterwarnings("error")
LABELS = np.repeat([0, 1, 2], [300, 10, 1])


@pytest.fixture
def activations():
    values = np.random.default_rng(0).normal(size=(311, 8)).astype(np.float32)
    values[:, :3] = np.maximum(values[:, :3], 0)
    values[:, 6:] = [0, 0.1]
    return values


def test_against_a_loop_over_neurons(activations):
    table = describe_neurons(activations, LABELS, 4)
    varying = activations[:300, :6].T.astype(float)
    assert table.iloc[0].to_dict() == pytest.approx(
        {
            "class": 0,
            "n": 300,
            "neurons": 8,
            "constant": 2,
            "zero_share": np.mean(activations[:300] == 0),
            "median_skew": np.median([stats.skew(neuron) for neuron in varying]),
            "non_normal_share": np.mean([stats.normaltest(neuron).pvalue < 0.005 for neuron in varying]),
        }
    )
    assert list(table["n"]) == [300, 10, 1, 0] and table["constant"][2] == 8
    assert list(table["non_normal_share"].isna()) == [False, True, True, True]


def test_reading_from_disk_in_passes_changes_nothing(activations, tmp_path, monkeypatch):
    expected = describe_neurons(activations, LABELS, 3)
    np.save(tmp_path / "reversed.npy", activations[::-1])
    on_disk = Rows(np.load(tmp_path / "reversed.npy", mmap_mode="r"), np.arange(311)[::-1])
    monkeypatch.setattr(by_class, "HELD_VALUES", 900)
    monkeypatch.setattr(by_class, "TESTED_VALUES", 600)
    pd.testing.assert_frame_equal(describe_neurons(on_disk, LABELS, 3), expected)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e100), (1000, 1e-3)])
def test_shape_ignores_location_and_scale(activations, offset, scale):
    moved = describe_neurons(offset + scale * activations.astype(float), LABELS, 3)
    expected = describe_neurons(activations, LABELS, 3)
    pd.testing.assert_frame_equal(moved.drop(columns="zero_share"), expected.drop(columns="zero_share"))
