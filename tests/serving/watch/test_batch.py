"""The rules for a batch, on made-up scores whose true labels are known."""

import numpy as np
import pandas as pd
import pytest
from made_up_streams import USUAL, record_of, scores, with_defects
from scipy.stats import binomtest

from neuroprofile.serving.reviewed import UNLABELLED
from neuroprofile.serving.score_log import read_score_log
from neuroprofile.serving.watch.batch import Asked, judge_batch, judge_with_labels
from neuroprofile.serving.watch.spot_checks import choose_from_batch
from neuroprofile.serving.watch.stream import CLASS_SHARES, ERRORS, RISKS, STUCK, UNFAMILIAR
from neuroprofile.serving.watch.thresholds import Thresholds

THRESHOLDS = Thresholds(USUAL, 0.02)


def judged(table, thresholds=THRESHOLDS, **options):
    return judge_batch(thresholds, 5, read_score_log(table, 5), **options)


def reviewed(table, n_checks=0, returns=lambda is_chosen: is_chosen, seed=0, **options):
    """The judgement after a reviewer has labelled the rows that `returns` picks."""
    log = read_score_log(table, 5)
    is_chosen, probabilities = choose_from_batch(log.scores.risks, n_checks or 1, seed)
    labels = np.where(returns(is_chosen), table.label, UNLABELLED)
    checks = Asked(np.flatnonzero(is_chosen), probabilities[is_chosen], labels[is_chosen])
    return judge_with_labels(THRESHOLDS, 5, log, labels, checks if n_checks else None, **options)


def holds(rate, truth):
    return rate.low <= truth <= rate.high


def test_a_usual_batch_gets_the_certified_threshold_even_if_it_is_sorted_by_class():
    table = scores(1000, 1).sort_values("prediction")
    accepted, status = judged(table)
    assert status.alarm == "" and accepted.tolist() == (table.risk <= USUAL.threshold(0.02)).tolist()
    assert holds(status.accuracy, 1 - table.wrong.mean())


@pytest.mark.parametrize(("shift", "reason"), [({"harder": 2}, RISKS), ({"unfamiliar": 1}, UNFAMILIAR)])
def test_a_shifted_batch_is_rejected_and_has_no_low_end_unless_it_adapts(shift, reason):
    table = scores(600, 2, **shift)
    accepted, status = judged(table)
    assert status.alarm == reason and not accepted.any() and status.accuracy.low == 0
    accepted, status = judged(table, adapts=True)
    assert accepted.any() and status.threshold <= THRESHOLDS.certified and status.accuracy.low == 0


def test_one_input_in_ten_out_of_distribution_leaves_no_low_end():
    outside = scores(100, 4, harder=5, unfamiliar=3).assign(label=-1)
    accepted, status = judged(pd.concat([scores(900, 3), outside]))
    assert UNFAMILIAR in status.alarm and status.accuracy.low == 0 and not accepted.any()


def test_a_slight_shift_raises_the_alarm_and_chance_seldom_does():
    def n_alarms(n_outside):
        batches = (
            pd.concat([scores(400 - n_outside, seed), scores(n_outside, seed + 50, harder=3, unfamiliar=1.5)])
            for seed in range(100, 140)
        )
        return sum(bool(judged(table)[1].alarm) for table in batches)

    assert n_alarms(0) <= 2 and n_alarms(40) >= 36


def test_only_the_frozen_frames_are_rejected():
    table = scores(400, 5)
    frozen = table.nsmallest(1, "risk")
    accepted, status = judged(pd.concat([table, *[frozen] * 60]))
    assert status.alarm == STUCK and status.accuracy.low == 0 and not accepted[400:].any()
    assert accepted[:400].tolist() == (table.risk <= THRESHOLDS.certified).tolist()


def test_a_growing_rare_class_does_not_break_the_target():
    thresholds = Thresholds(record_of(with_defects(4000, 0, 0.02)), 0.02)
    table = with_defects(2000, 1, 0.15)
    assert table.wrong[table.risk <= thresholds.certified].mean() > 0.05
    accepted, status = judged(table, thresholds)
    assert CLASS_SHARES in status.alarm and table.wrong[accepted].sum() <= 0.03 * accepted.sum()


def test_spot_checks_measure_a_shifted_batch_and_reopen_it():
    table = scores(500, 6, harder=1.5, unfamiliar=1)
    runs = [reviewed(table, 100, seed=seed) for seed in range(20)]
    assert sum(holds(status.accuracy, 1 - table.wrong.mean()) for _, status, _ in runs) >= 18
    accepted = np.array([run[0] for run in runs])
    assert accepted.mean() > 0.15 and (accepted & table.wrong.to_numpy()).sum() <= 0.03 * accepted.sum()


@pytest.mark.parametrize("adapts", [False, True])
def test_errors_that_the_risk_does_not_show_close_the_batch(adapts):
    table = scores(600, 7, hidden=0.3)
    assert judged(table)[1].alarm == ""
    # 25 labels are too few for a supported threshold, so `adapts` guesses one.
    accepted, status, _ = reviewed(table, 25, adapts=adapts)
    assert status.alarm == ERRORS and not accepted.any()


def test_labels_for_every_row_are_counted():
    for table in (scores(300, 8, harder=1), scores(5, 8, harder=5)):
        _, status, _ = reviewed(table, returns=np.ones_like)
        expected = binomtest(int((~table.wrong).sum()), len(table))
        assert status.accuracy == pytest.approx(
            (expected.statistic, *expected.proportion_ci(method="wilson"))
        )


def test_labels_for_every_rejected_row_are_a_census():
    table = scores(800, 9)
    rejected = (table.risk > THRESHOLDS.certified).to_numpy()
    _, alone, _ = reviewed(table, 60)
    _, status, asked = reviewed(table, 60, lambda is_chosen: is_chosen | rejected)
    assert asked.rows[asked.probabilities == 1].tolist() == np.flatnonzero(rejected).tolist()
    assert holds(status.accuracy, 1 - table.wrong.mean())
    assert status.accuracy.high - status.accuracy.low < alone.accuracy.high - alone.accuracy.low


@pytest.mark.parametrize("n_checks", [0, 150])
@pytest.mark.parametrize("picked", ["wrong", "not wrong", "risk > 0.1", "risk < 0.1"])
def test_a_reviewer_who_picks_the_rows_cannot_bias_the_intervals(picked, n_checks):
    table = scores(600, 10, harder=0.2)
    accepted, status, _ = reviewed(table, n_checks, lambda _: table.eval(picked))
    assert holds(status.accuracy, 1 - table.wrong.mean())
    assert holds(status.error_rate, table.wrong[accepted].mean())


def test_a_few_labels_outside_any_sample_count_only_if_they_refute_the_guess():
    table = scores(600, 11)
    assert reviewed(table, returns=lambda _: table.index < 50)[1].accuracy == judged(table)[1].accuracy
    table = scores(600, 11, hidden=0.3)
    _, status, _ = reviewed(table, returns=lambda _: table.wrong)
    assert holds(status.accuracy, 1 - table.wrong.mean()) and not holds(judged(table)[1].accuracy, 0.7)


def test_rows_without_a_risk_are_never_accepted_so_their_errors_raise_no_alarm():
    table = scores(600, 12)
    untested = table.index % 10 == 0
    table.loc[untested, ["risk", "label"]] = np.nan, -1
    log = read_score_log(table, 5, missing_risk=0.01)
    accepted, status, _ = judge_with_labels(THRESHOLDS, 5, log, table.label.to_numpy(int), None)
    assert status.alarm == "" and accepted.tolist() == (table.risk <= THRESHOLDS.certified).tolist()
