import numpy as np
import pytest

from neuroprofile import ProfileModel, Trace
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.calibration import UNSEEN, Calibration
from neuroprofile.detectors.histograms import Distance, distance_table

# Predicted as classes 0, 1 and 0.
TRACE = Trace([[1.0], [1.0], [3.0]], [[1, 0], [0, 1], [1, 0]])


@pytest.fixture
def profiles():
    """Class 0 alone, with half of its images in [0, 2) and half in [4, 6)."""
    return ProfileModel(floor=1e-3).fit([[0.0], [0.0], [4.0], [4.0]], [0] * 4)


def test_an_image_whose_class_has_no_profile_keeps_its_row_without_a_distance(profiles):
    table = distance_table(
        profiles, TRACE, "test", Split(np.zeros(3), np.array([0, 0, 1]), np.array([7, 8, 9]))
    )
    assert table[["source", "label", "prediction"]].to_numpy().tolist() == [[7, 0, 0], [8, 0, 1], [9, 1, 0]]
    assert table.distance.tolist() == pytest.approx([np.log(2), np.nan, np.log(1000)], nan_ok=True)
    assert table.empty_bins.fillna(-1).tolist() == [0, -1, 1]


@pytest.mark.parametrize("rows", [[1], slice(0)], ids=["nothing to score", "no images"])
def test_a_set_may_have_no_distances_and_no_labels(profiles, rows):
    table = distance_table(profiles, TRACE[rows], "noise")
    assert len(table) == len(TRACE[rows])
    assert table[["label", "distance"]].count().tolist() == [0, 0]


def test_as_a_detector_the_distance_is_highest_for_a_class_without_a_profile():
    train = Trace([[0.0], [0.0], [4.0], [4.0]], [[1, 0]] * 4)
    scores = Distance(ProfileModel(floor=1e-3).fit(train.activations, [0] * 4)).score(TRACE)
    assert scores.tolist() == pytest.approx([np.log(2), UNSEEN, np.log(1000)])


def test_percentiles_count_ties_and_stay_within_the_class():
    held_out = Calibration(np.array([4.0, 2, 2, 1, 100]), np.array([0, 0, 0, 0, 1]), 3, min_class_size=0)
    found = held_out.percentile(np.array([0, 2, 9, 9, np.nan, 9]), np.array([0, 0, 0, 1, 0, 2]))
    assert found == pytest.approx([0, 75, 100, 0, np.nan, np.nan], nan_ok=True)
