import numpy as np
import pandas as pd
import pytest

from neuroprofile import ProfileModel, Trace
from neuroprofile.study.distances import counted_rows, distance_table, percentile_among

# Predicted as classes 0, 1 and 0.
TRACE = Trace([[1.0], [1.0], [3.0]], [[1, 0], [0, 1], [1, 0]])


@pytest.fixture
def profiles():
    """Class 0 alone, with half of its images in [0, 2) and half in [4, 6)."""
    return ProfileModel(floor=1e-3).fit([[0.0], [0.0], [4.0], [4.0]], [0] * 4)


def test_an_image_whose_class_has_no_profile_keeps_its_row_without_a_distance(profiles):
    table = distance_table(profiles, TRACE, "test", source=np.array([7, 8, 9]), label=np.array([0, 0, 1]))
    assert table[["source", "label", "prediction"]].to_numpy().tolist() == [[7, 0, 0], [8, 0, 1], [9, 1, 0]]
    assert table.distance.tolist() == pytest.approx([np.log(2), np.nan, np.log(1000)], nan_ok=True)
    assert table.empty_bins.fillna(-1).tolist() == [0, -1, 1]


@pytest.mark.parametrize("rows", [[1], slice(0)], ids=["nothing to score", "no images"])
def test_a_set_may_have_no_distances_and_no_labels(profiles, rows):
    table = distance_table(profiles, TRACE[rows], "noise")
    assert len(table) == len(TRACE[rows])
    assert table[["label", "distance"]].count().tolist() == [0, 0]


def test_only_correct_rows_count_unless_all_are_asked_for():
    assert counted_rows(TRACE, np.array([0, 0, 0]), correct_only=True).tolist() == [0, 2]
    assert counted_rows(TRACE, np.array([0, 0, 0]), correct_only=False).tolist() == [0, 1, 2]


def test_percentiles_count_ties_and_stay_within_the_class():
    held_out = pd.DataFrame({"prediction": [0, 0, 0, 0, 0, 1], "distance": [4, 2, 2, 1, np.nan, 100]})
    table = pd.DataFrame({"prediction": [0, 0, 0, 1, 0, 2], "distance": [0, 2, 9, 9, np.nan, 9]})
    assert percentile_among(held_out, table) == pytest.approx([0, 75, 100, 0, np.nan, np.nan], nan_ok=True)
