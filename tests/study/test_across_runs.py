import math

import numpy as np
import pandas as pd
import pytest

from neuroprofile.study import variability


@pytest.mark.parametrize(
    ("wide", "narrow", "tally", "scope", "always_in"),
    [
        (["holds", "holds"], ["holds", "untested"], (3, 3), "general", ["wide", "narrow"]),
        (["holds", "holds"], ["not applicable"] * 2, (2, 2), "general", ["wide"]),
        (["holds", "holds"], ["holds", "partly"], (3, 4), "some networks", ["wide"]),
        (["holds", "fails"], ["untested"] * 2, (1, 2), "some seeds", []),
        (["partly", "partly"], ["fails", "fails"], (0, 4), "no run", []),
        (["untested"] * 2, ["untested"] * 2, (0, 0), "not judged", []),
    ],
)
def test_a_scope_counts_only_runs_that_can_judge(wide, narrow, tally, scope, always_in):
    claims = pd.DataFrame({"group": ["wide"] * 2 + ["narrow"] * 2, "verdict": wide + narrow})
    counts = variability.claim_counts(claims.assign(claim=1, set="test", statement="Alike"))
    [row] = variability.claim_scopes(counts).itertuples()
    assert ((row.holds, row.judged), row.scope, row.always_in) == (tally, scope, "; ".join(always_in))


def test_delta_ranges_skip_thin_classes_and_give_the_paper_only_on_its_data():
    deltas = pd.DataFrame(
        [
            ("fashion-mnist", "rotation", 50, -0.2),
            ("fashion-mnist", "rotation", 5, -0.6),
            ("fashion-mnist", "rotation", 4, 1.0),
            ("fashion-mnist", "test", 50, 0.0),
            ("digits", "rotation", 50, -0.9),
        ],
        columns=["data", "set", "n_other", "cliffs_delta"],
    ).assign(network="cnn", class_name="a", **{"class": 0})
    ranges = variability.delta_ranges(variability.measured_deltas(deltas))
    fashion, digits = ranges[["runs", "lowest", "highest", "paper"]].to_numpy().tolist()
    assert fashion == [2, -0.6, -0.2, -0.875]  # the last is from Table VIII
    assert digits[:3] == [1, -0.9, -0.9] and math.isnan(digits[3])


def test_a_prediction_interval_holds_a_further_run_19_times_in_20():
    runs = np.tanh(np.random.default_rng(0).normal(-1.5, 0.6, size=(1000, 6)))
    intervals = np.array([variability.prediction_interval(pd.Series(five)) for five in runs[:, :5]])
    is_inside = (intervals[:, 0] <= runs[:, 5]) & (runs[:, 5] <= intervals[:, 1])
    assert is_inside.mean() == pytest.approx(0.95, abs=0.015)
    assert np.isfinite(variability.prediction_interval(pd.Series([-1.0, -0.99]))).all()
    assert np.isnan(variability.prediction_interval(pd.Series([-0.5]))).all()


def test_the_best_baseline_is_each_runs_own_and_never_one_of_ours():
    aurocs = {
        "a": {"monitor": 0.9, "monitor_no_logits": 0.99, "distance": 0.95, "energy": 0.8, "neighbours": 0.7},
        "b": {"monitor": 0.9, "distance": 0.6, "energy": math.nan, "neighbours": 0.91},
    }
    means = pd.DataFrame(
        [(cell, name, auroc, 0.9 - auroc) for cell, row in aurocs.items() for name, auroc in row.items()],
        columns=["cell", "detector", "auroc", "difference"],
    ).assign(set="mean", group="cnn", seed=1)
    means = means.assign(difference_low=means.difference - 0.02, difference_high=means.difference + 0.02)
    detectors = pd.concat([means, means.assign(set="noise", auroc=1.0)], ignore_index=True)
    margins = variability.monitor_margins(detectors)
    assert margins[["cell", "detector", "outcome"]].to_numpy().tolist() == [
        ["a", "energy", "ahead"],
        ["b", "neighbours", "level"],
        ["a", "distance", "behind"],
        ["b", "distance", "ahead"],
    ]
    assert margins["monitor_auroc"].tolist() == pytest.approx([0.9] * 4)


def test_the_monitor_meets_the_one_layer_baselines_with_and_without_its_layers():
    def contest(own, **aurocs):
        rows = pd.DataFrame({"detector": list(aurocs), "auroc": list(aurocs.values())})
        lead = own - rows.auroc
        leads = {"difference": lead, "difference_low": lead - 0.005, "difference_high": lead + 0.005}
        return rows.assign(set="mean", cell="a", group="cnn", seed=1, **leads)

    margins = variability.monitor_margins(
        contest(0.95, monitor=0.95, distance=0.7, neighbours_layers=0.96, neighbours_gap=0.93, energy=0.8),
        contest(0.93, monitor_no_layers=0.93, neighbours_gap=0.93),
    )
    assert margins[["ours", "detector", "outcome"]].to_numpy().tolist() == [
        ["monitor", "neighbours_layers", "behind"],
        ["monitor", "neighbours_gap", "ahead"],
        ["monitor_no_layers", "neighbours_gap", "level"],
        ["monitor", "distance", "ahead"],
    ]


def test_a_headline_range_is_over_the_runs_of_one_group():
    passing = pd.DataFrame(
        {"group": ["a", "a", "a", "b"], "set": "noise", "share": [0.5, 0.2, math.nan, 0.9]}
    )
    ranges = variability.headline_ranges(passing, pd.DataFrame(), pd.DataFrame())
    assert ranges[["group", "runs", "lowest", "highest"]].to_numpy().tolist() == [
        ["a", 2, 0.2, 0.5],
        ["b", 1, 0.9, 0.9],
    ]
