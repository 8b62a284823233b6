import numpy as np
import pandas as pd
import pytest

from neuroprofile.stats.by_class import class_deltas, compare_sets, share_inside, summarise

pytestmark = pytest.mark.filterwarnings("error")
NAMES = ["cat", "dog", "eel"]


def table_of(cells):
    rows = [(name, k, value) for (name, k), values in cells.items() for value in values]
    return pd.DataFrame(rows, columns=["set", "prediction", "distance"])


@pytest.fixture
def distances():
    return table_of(
        {
            ("train", 0): range(10, 31),
            ("train", 1): range(40, 61),
            ("test", 0): range(101),
            ("test", 1): range(41, 62),
            ("noise", 0): range(200, 301),
            ("noise", 1): [500],
            ("rotation", 0): [5, 10, 30, 95, 201, np.nan],
            ("rotation", 1): [50],
            ("rotation", 2): [np.nan],
        }
    )


def test_summary_keeps_empty_classes_and_drops_unscored_images(distances):
    summary = summarise(distances, NAMES, ["rotation", "absent"])
    assert list(summary) == ["set", "class", "class_name", "n", "mean", "std", "min", "max"]
    assert list(summary["n"]) == [5, 1, 0, 0, 0, 0]
    assert list(summary["class_name"]) == NAMES * 2
    expected = [[68.2, np.std([5, 10, 30, 95, 201], ddof=1), 5, 201], [50, np.nan, 50, 50], [np.nan] * 4]
    np.testing.assert_allclose(summary.loc[:2, "mean":], expected)


def test_comparisons_are_corrected_within_each_set(distances):
    tests = compare_sets(distances, NAMES, ["test", "noise"], seed=0)
    assert " ".join(tests) == (
        "set class class_name n_train n_other es_statistic es_p es_p_valid es_p_bonferroni es_p_bh ks_p ad_p "
        "ranksum_p cliffs_delta delta_low delta_high size cohens_d note"
    )
    p = tests["es_p_valid"].to_numpy()
    np.testing.assert_allclose(tests["es_p_bonferroni"], np.minimum(3 * p, 1))
    np.testing.assert_allclose(tests["es_p_bh"], [2 * p[0], p[1], np.nan, p[3], np.nan, np.nan])
    assert list(tests["cliffs_delta"][3:5]) == [-1, -1]

    alone = compare_sets(distances, NAMES, ["noise"], seed=0)
    pd.testing.assert_frame_equal(alone, tests[3:].reset_index(drop=True))
    cheap = class_deltas(distances, 3, ["test", "noise"])
    pd.testing.assert_frame_equal(cheap, tests[list(cheap)])


def test_a_hundred_classes_can_still_reject():
    distances = table_of({("train", 0): range(40), ("noise", 0): range(100, 140)})
    tests = compare_sets(distances, [str(k) for k in range(100)], ["noise"], seed=0)
    assert tests["es_p_bonferroni"][0] == pytest.approx(0.025)


def test_no_sets_give_an_empty_table(distances):
    assert compare_sets(distances, NAMES, [], seed=0).shape == (0, 19)


def test_shares_by_hand(distances):
    shares = share_inside(distances, NAMES, ["rotation"])
    expected = [[5, 2 / 5, 3 / 5, 4 / 5], [1, 1, 1, np.nan], [0, np.nan, np.nan, np.nan]]
    np.testing.assert_allclose(shares.loc[:, "n":], expected)
