from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from dnn_tip.apfd import apfd_from_order
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from neuroprofile.stats.detection import apfd, aurc, auroc, contest, false_alarm_table
from neuroprofile.stats.estimates import paired_difference, share

pytestmark = pytest.mark.filterwarnings("error")
NEGATIVES = {"far": "clean", "near": "clean", "turned": "near"}


@settings(derandomize=True, deadline=None, max_examples=30)
@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=15)] * 2)
def test_auroc_is_scikit_learns(negatives, positives):
    truth = [0] * len(negatives) + [1] * len(positives)
    assert auroc(negatives, positives) == pytest.approx(roc_auc_score(truth, negatives + positives))


def test_aurc_by_hand():
    assert aurc([0.9, 0.1, 0.5, 0.3], [True, False, False, True]) == pytest.approx(
        (0 + 1 / 2 + 1 / 3 + 2 / 4) / 4
    )
    assert np.isnan([aurc([], []), apfd([], []), apfd([0.5], [False])]).all()


def test_apfd_is_dnn_tips():
    generator = np.random.default_rng(0)
    values = generator.random(200)
    wrong = generator.random(200) < values
    assert apfd(values, wrong) == pytest.approx(apfd_from_order(wrong, np.argsort(-values)))


@pytest.mark.parametrize("metric", [aurc, apfd])
def test_ties_give_the_mean_over_their_orders(metric):
    wrong = [False, True, False, False, True]
    untied = [metric([0, *order, 9], wrong) for order in permutations([1, 2, 3])]
    assert metric([0, 1, 1, 1, 9], wrong) == pytest.approx(np.mean(untied))


@pytest.fixture
def scores(monkeypatch):
    monkeypatch.setattr("neuroprofile.stats.detection.DRAWS", 50)
    generator = np.random.default_rng(0)
    shift = np.repeat([0, 2, 0.5, 1], 30)
    return pd.DataFrame(
        {
            "set": np.repeat(["clean", "far", "near", "turned"], 30),
            "source": np.concatenate([np.arange(30), generator.integers(30, size=90)]),
            "sharp": generator.normal(shift),
            "tied": generator.normal(shift / 2).round(),
        }
    )


def run(scores, **changes):
    options = {"detectors": ["sharp", "tied"], "negatives": NEGATIVES, "mean_of": ["far", "near"]}
    options |= {"reference": "sharp", "seed": 3}
    return contest(scores, **options | changes).set_index(["detector", "set"])


def test_contest_equals_a_bootstrap_that_copies_rows(scores):
    sets, sources = scores["set"].to_numpy(), scores["source"].to_numpy()

    def measure(rows, detector):
        values, names = scores[detector].to_numpy()[rows], sets[rows]
        found = [
            (1 + np.sign(np.subtract.outer(values[names == positive], values[names == negative])).mean()) / 2
            for positive, negative in NEGATIVES.items()
        ]
        return np.array([*found, np.mean(found[:2])])

    generator = np.random.default_rng(3)
    draws = [np.arange(30), *(generator.integers(30, size=30) for _ in range(50))]
    resampled = [np.concatenate([np.flatnonzero(sources == source) for source in draw]) for draw in draws]
    sharp, tied = (np.array([measure(rows, name) for rows in resampled]) for name in ("sharp", "tied"))
    expected = [[x[0], *np.percentile(x[1:], [2.5, 97.5], axis=0)] for x in (tied, sharp - tied)]

    table = run(scores)
    assert list(table.loc["tied"].index) == ["far", "near", "turned", "mean"]
    np.testing.assert_allclose(
        table.loc["tied"].loc[:, "auroc":"difference_high"], np.vstack(expected).T, atol=1e-12
    )
    assert (table.loc["sharp"].loc[:, "difference":"difference_high"] == 0).all(axis=None)


def test_copies_of_an_image_add_no_certainty(scores):
    pd.testing.assert_frame_equal(
        run(pd.concat([scores] * 5)).drop(columns="n"), run(scores).drop(columns="n")
    )


def test_an_empty_set_is_nan_and_left_out_of_the_mean(scores):
    table = run(scores[scores["set"] != "near"]).loc["tied"]
    assert list(table["n"]) == [30, 0, 30, 30]
    assert table.loc[["near", "turned"], "auroc":"difference_high"].isna().all(axis=None)
    np.testing.assert_array_equal(table.loc["mean"], table.loc["far"])
    assert run(scores[:0])["auroc"].isna().all()


def test_a_set_of_one_survives_draws_that_miss_it(scores):
    assert run(scores[:31]).loc["sharp", "far"].notna().all()


def test_a_score_that_is_not_a_number_is_refused(scores):
    with pytest.raises(ValueError, match="'tied' hold NaN"):
        run(scores.assign(tied=np.nan))


def test_wilson_interval_by_hand():
    assert share([False] * 10)[:3] == pytest.approx((0, 0, 1.96**2 / (10 + 1.96**2)), abs=1e-4)
    assert np.isnan(share([])[:3]).all() and share([]).left_out


def test_paired_difference_matches_the_normal_approximation():
    a, b = np.arange(1000) < 500, (np.arange(1000) >= 100) & (np.arange(1000) < 540)
    reach = 1.96 * stats.sem(a.astype(float) - b)
    assert paired_difference(a, b)[:3] == pytest.approx((0.06, 0.06 - reach, 0.06 + reach), abs=1e-3)
    assert np.isnan(paired_difference([], [])[:3]).all() and paired_difference([], []).left_out


def simulated_flags(n_calibration, n_checked, rate, seed):
    generator = np.random.default_rng(seed)
    calibration, checked = generator.random((3000, 1, n_calibration)), generator.random((3000, n_checked, 1))
    return ((1 + (calibration >= checked).sum(axis=2)) / (n_calibration + 1) <= rate).sum(axis=1)


@pytest.mark.parametrize(
    ("held_out", "n", "rate", "expected"),
    [
        (50, 400, 0.01, (0, 0)),
        (50, 400, 1, (400, 400)),
        (99, 5000, 0.29, stats.betabinom.interval(0.95, 5000, 29, 71)),
    ],
)
def test_bounds_at_the_edges(held_out, n, rate, expected):
    table = false_alarm_table(np.zeros(n, int), np.ones(n), np.array([held_out]), [rate], min_class_size=1)
    assert tuple(table.set_index("class").loc[0, ["low", "high"]]) == expected


def test_table_by_class_and_overall():
    classes = np.repeat([0, 1, 2], [80, 60, 20])
    p_values = np.concatenate([np.linspace(0.0125, 1, 80), np.full(60, 0.1), np.ones(20)])
    counts = np.array([49, 39, 11, 0])
    table = false_alarm_table(classes, p_values, counts, [0.1], min_class_size=20).set_index("class")
    assert list(table.index) == [-1, 0, 1, 2, 3]
    assert list(table["n"]) == [160, 80, 60, 20, 0] and list(table["flagged"]) == [68, 8, 60, 0, 0]
    assert list(table["within"]) == [False, True, False, True, True]
    assert list(table["own_calibration"]) == [False, True, True, False, False]
    assert tuple(table.loc[0, ["low", "high"]]) == stats.betabinom.interval(1 - 0.05 / 4, 80, 5, 45)
    total = sum(simulated_flags(n, m, 0.1, seed=n) for n, m in [(49, 80), (39, 60), (99, 20)])
    assert list(table.loc[-1, ["low", "high"]]) == pytest.approx(np.percentile(total, [2.5, 97.5]), abs=1)
