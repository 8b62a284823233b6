import io
import json

import numpy as np
import pandas as pd
import pytest
from made_up_streams import NAMES, USUAL, excess_errors, record_of, scores, watch, with_defects
from scipy.stats import binomtest

from neuroprofile.serving.watch.replay import replayed
from neuroprofile.serving.watch.spot_checks import choose_from_batch
from neuroprofile.serving.watch.stream import ERRORS, RISKS
from neuroprofile.stats.label_shift import class_weights


def scored(stream, **options):
    own = watch(**options)
    return own, own.add(stream)


def holds(interval, truth):
    return interval.low <= truth <= interval.high


@pytest.mark.parametrize("harder", [0, 3])
def test_spot_checks_are_drawn_with_the_stated_probabilities(harder):
    table = watch().add(scores(20_000, 1, harder=harder))
    assert table.spot_check.mean() == pytest.approx(0.05, abs=0.005)
    assert table.position.tolist() == list(range(20_000))
    for _, rows in table.groupby(pd.qcut(table.risk, 3), observed=True):
        assert binomtest(rows.spot_check.sum(), len(rows), rows.spot_check_probability.mean()).pvalue > 0.001
    assert table.spot_check[table.accepted].any() == (harder == 0)


def test_a_batch_gets_exactly_as_many_spot_checks_as_asked_for():
    risks = scores(200, 0).risk.to_numpy()
    draws = [choose_from_batch(risks, 20, seed) for seed in range(2000)]
    assert {chosen.sum() for chosen, _ in draws} == {20}
    assert np.mean([chosen for chosen, _ in draws], axis=0) == pytest.approx(draws[0][1], abs=0.035)
    assert choose_from_batch(risks, 500, 0)[0].all()


def test_the_intervals_hold_and_beat_plain_random_labels():
    stream = scores(2000, 1, harder=1.5, hidden=0.02)
    truth = 1 - stream.wrong.mean()
    intervals = []
    for seed in range(30):
        own, table = scored(stream, seed=seed)
        own.add_labels(table[table.spot_check])
        intervals.append(own.status().accuracy)
    assert sum(holds(interval, truth) for interval in intervals) >= 27
    plain = binomtest(round(100 * truth), 100).proportion_ci(method="wilson")
    assert np.mean([high - low for _, low, high in intervals]) < 0.9 * (plain.high - plain.low)


def test_with_every_label_the_rates_are_the_plain_ones():
    own, table = scored(scores(1500, 1), spot_check_rate=1)
    own.add_labels(table)
    table = table[table.spot_check]  # without a few chance repeats
    accepted = table[table.accepted]
    assert own.status().accuracy.value == pytest.approx(1 - table.wrong.mean())
    wilson = binomtest(accepted.wrong.sum(), len(accepted)).proportion_ci(method="wilson")
    assert own.status().error_rate == pytest.approx((accepted.wrong.mean(), *wilson), abs=1e-4)
    assert repr(own.status().error_rate).startswith("ErrorRate(value=")

    members = table[table.label == 2]
    predicted = table[table.prediction == 2]
    expected = {
        "share": len(predicted) / len(table),
        "accepted": predicted.accepted.mean(),
        "precision": 1 - predicted.wrong.mean(),
        "recall": 1 - members.wrong.mean(),
        "wrong": predicted.wrong[predicted.accepted].mean(),
        "missed": (members.wrong & members.accepted).mean(),
        "labels": len(members),
    }
    assert own.by_class().loc["cat", list(expected)].to_dict() == pytest.approx(expected)


def test_without_labels_no_rate_is_made_up():
    own = watch()
    assert own.by_class().share.isna().all() and own.history.empty
    own.add(scores(300, 1))
    table = own.by_class()
    assert table.share.sum() == pytest.approx(1) and table.precision.isna().all()
    assert np.isnan(own.status().error_rate.value) and own.status().labels == 0


def test_labels_reopen_the_watch_as_far_as_they_support():
    own = watch()
    own.add(scores(500, 1))
    stream = scores(5000, 2, harder=1.5)
    played = replayed(own, stream, label_delay=100)
    best = (stream.sort_values("risk").wrong.expanding().mean() <= 0.02).sum() / len(stream)
    assert own.status().alarm == RISKS and not played.accepted[100:500].any()
    assert played.accepted[2200:].mean() > 0.6 * best and excess_errors(played) <= 0
    assert holds(own.status().error_rate, played.wrong[played.accepted].mean())


def test_labels_keep_the_watch_closed_if_the_risk_has_lost_its_meaning():
    played = replayed(watch(), scores(4000, 2, harder=1.5, hidden=0.3), label_delay=100)
    assert played.accepted.mean() < 0.02 and excess_errors(played) <= 20


def test_labels_of_every_rejected_row_reopen_it_sooner():
    thresholds = []
    for only_checks in (True, False):
        own, table = scored(scores(400, 2, harder=1.5))
        own.add_labels(table[table.spot_check] if only_checks else table)
        thresholds.append(own.status().threshold)
    assert thresholds[0] == 0 < thresholds[1] and own.status().labels > 300


@pytest.mark.parametrize("harder", [4, 0.7])
def test_labels_from_before_a_further_shift_do_not_keep_it_open(harder):
    own = watch()
    replayed(own, scores(3000, 2, harder=2), label_delay=100)
    assert own.status().threshold > 0
    played = replayed(own, scores(1000, 3, harder=harder, hidden=0.5))
    assert own.status().threshold == own.status().labels == 0 and excess_errors(played) <= 20


def test_labels_close_the_watch_when_the_scores_show_nothing():
    own = watch()
    replayed(own, scores(2000, 1), label_delay=100)
    assert own.status().alarm == ""
    played = replayed(own, scores(2000, 2, hidden=0.4), label_delay=100)
    assert own.status().alarm == ERRORS and played.accepted[700:].mean() < 0.02
    assert own.status().accuracy.high < 0.7  # the labels from before are set aside


REVIEWERS = {
    "only corrections": lambda table: table[table.wrong],
    "only confirmations": lambda table: table[~table.wrong],
    "only rejected rows": lambda table: table[~table.accepted],
    "spot checks and corrections": lambda table: table[table.spot_check | table.wrong],
    "spot checks and rejected rows": lambda table: table[table.spot_check | ~table.accepted],
}


@pytest.mark.parametrize("harder", [0, 2])
@pytest.mark.parametrize("reviewer", REVIEWERS)
def test_a_reviewer_who_picks_rows_cannot_bias_an_interval(reviewer, harder):
    own, table = scored(scores(4000, 1, harder=harder), spot_check_rate=0.1)
    own.add_labels(REVIEWERS[reviewer](table))
    status = own.status()
    assert status.labels > 20 and holds(status.accuracy, 1 - table.wrong.mean())
    if harder == 0:
        assert status.alarm == "" and holds(status.error_rate, table.wrong[table.accepted].mean())
    assert status.accuracy.value == pytest.approx(1 - table.wrong.mean(), abs=0.1)
    if reviewer.startswith("spot checks"):
        assert status.accuracy.high - status.accuracy.low < 0.1


def test_scattered_labels_of_other_rows_change_nothing():
    statuses = []
    for with_confirmations in (False, True):
        own, table = scored(scores(2000, 1, harder=1.5))
        own.add_labels(table[table.spot_check | (with_confirmations & ~table.wrong)])
        statuses.append(repr(own.status()))
    assert statuses[0] == statuses[1]


def test_a_reviewer_who_skips_the_errors_cannot_reopen_it():
    own, table = scored(scores(4000, 1, harder=2, hidden=0.1))
    own.add_labels(table[~table.wrong])
    assert own.status().threshold == 0


FORMS = {
    "names": lambda rows: rows.assign(label=np.array(NAMES)[rows.label]),
    "names and indices": lambda rows: rows.assign(label=rows.label.replace({1: "bee"})),
    "CSV": lambda rows: pd.read_csv(io.StringIO(rows.to_csv(index=False))),
    "CSV as text": lambda rows: pd.read_csv(io.StringIO(rows.to_csv()), dtype=str),
    "JSON": lambda rows: json.loads(rows.to_json()),
    "records": lambda rows: json.loads(rows.to_json(orient="records")),
    "floats": lambda rows: rows.astype({"label": float, "position": float}),
    "twice": lambda rows: pd.concat([rows.assign(label=0), rows]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shift", [{"harder": 1.5}, {"hidden": 0.3}])
def test_labels_count_the_same_in_any_form_order_or_number_of_times(form, shift):
    plain, table = scored(scores(1500, 2, **shift))
    other, _ = scored(scores(1500, 2, **shift))
    checks = table[table.spot_check]
    plain.add_labels(checks)
    shuffled = checks.sample(frac=1, random_state=0)
    for part in (shuffled[30:], shuffled[:40], shuffled[:0]):
        other.add_labels(FORMS[form](part))
    assert plain.status().labels > 30 and repr(other.status()) == repr(plain.status())


@pytest.mark.parametrize("ood", ["OOD", " ood", -1, "-1"])
def test_an_ood_input_is_wrong_and_an_empty_label_is_none(ood):
    own, table = scored(scores(40, 1), spot_check_rate=1, max_error=0.5)
    labels = [*table.prediction[:10], *[ood] * 10, *[None, "", np.nan, pd.NA] * 5]
    own.add_labels(table.assign(label=pd.Series(labels, dtype=object)))
    assert own.status().labels == 20 and own.status().accuracy.value == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows.drop(columns="label"), "lack label"),
        (lambda rows: rows.drop(columns="position"), "These rows lack position"),
        (lambda rows: rows.assign(label="fox"), "the row with position 0 has the label 'fox'.*OOD"),
        (lambda rows: rows.assign(label=5), "'5'.*from 0 to 4"),
        (lambda rows: rows.assign(position=rows.position + 1000), "returned no row with position 1000"),
        (lambda rows: rows.assign(position=rows.position.to_numpy()[::-1]), "returned no row"),
        (lambda rows: rows.assign(unfamiliarity=rows.unfamiliarity + 0.1), "returned no row"),
        (lambda rows: rows.assign(position=0.5), "whole number"),
    ],
)
def test_bad_labels_are_refused_whole(change, cause):
    own, table = scored(scores(300, 1))
    with pytest.raises(ValueError, match=cause):
        own.add_labels(change(table))
    assert own.status().labels == 0


def test_labels_that_come_after_their_rows_are_forgotten_get_a_warning():
    own, table = scored(scores(2500, 1), spot_check_rate=1)
    with pytest.warns(UserWarning, match="100 labels came too late"):
        own.add_labels(table[:100])


def test_labels_open_a_watch_whose_held_out_inputs_were_too_few():
    assert USUAL.threshold(0.002) == 0
    own, table = scored(scores(2000, 1), max_error=0.002, spot_check_rate=1)
    own.add_labels(table)
    assert not table.accepted.any() and 0 < own.status().threshold < 0.02


def played_quickly(own, stream, reviewer=lambda table: table[table.spot_check]):
    """Calls of 200 rows, whose labels come right after each."""
    tables = []
    for start in range(0, len(stream), 200):
        tables.append(own.add(stream.iloc[start : start + 200]))
        own.add_labels(reviewer(tables[-1]))
    return pd.concat(tables)


def test_confident_errors_that_no_curve_fits_close_it_for_good():
    confident = scores(400, 1, harder=-4, unfamiliar=1).assign(label=-1, wrong=True)
    stream = pd.concat([scores(9600, 2, harder=1, unfamiliar=1), confident]).sample(frac=1, random_state=0)
    assert played_quickly(watch(), stream).accepted[6000:].mean() < 0.02


def test_skipped_spot_checks_count_as_wrong():
    stream = scores(4000, 1, unfamiliar=1.5)
    is_ood = np.random.default_rng(5).random(4000) < 1 / 8
    stream = stream.assign(label=stream.label.mask(is_ood), wrong=stream.wrong | is_ood)
    assert played_quickly(watch(), stream).accepted[2000:].mean() < 0.02


def test_gaps_and_early_labels_do_not_close_a_reopened_watch():
    own, table = scored(scores(6000, 1, unfamiliar=1.5))
    checks = table[table.spot_check]
    for part in (checks[:100], checks[-1:], checks[200:250], checks[255:260]):
        own.add_labels(part)
        assert own.status().threshold > 0.02
    assert 140 < own.status().labels <= 150  # the first few may be from before the shift


def test_a_reviewer_of_rejected_rows_alone_keeps_it_open():
    played = played_quickly(watch(), scores(4000, 1, unfamiliar=1.5), lambda table: table[~table.accepted])
    assert played.accepted[1000:].mean() > 0.6 and excess_errors(played) <= 0


def defect_watch(**options):
    return watch(record_of(with_defects(4000, 1, 0.03)), 0.025, ["good", "defect"], **options)


def test_a_reopened_watch_closes_when_a_rare_class_grows():
    def shifted(n, seed, share):
        table = with_defects(n, seed, share)
        return table.assign(unfamiliarity=table.unfamiliarity + 1.5)

    own = defect_watch()
    assert played_quickly(own, shifted(4000, 2, 0.005)).accepted[3000:].mean() > 0.5
    assert not own.add(shifted(1000, 3, 0.2)).accepted[200:].any()


def test_labels_reopen_a_watch_that_new_class_shares_closed():
    stream = with_defects(3000, 2, 0.3)
    own = defect_watch(spot_check_rate=0.2)
    played = played_quickly(own, stream.assign(label=stream.prediction, wrong=False))
    assert not played.accepted[:200].any() and played.accepted[1500:].mean() > 0.8


def test_labels_that_break_max_missed_close_it():
    held_out = with_defects(4000, 1, 0.03)
    held_out = held_out[~held_out.wrong]
    own = watch(record_of(held_out), 0.05, ["good", "defect"], max_missed={1: 0.1}, spot_check_rate=1)
    played = played_quickly(own, with_defects(3000, 2, 0.03))
    assert played.accepted[:200].mean() > 0.9 and own.status().alarm == ERRORS
    assert (played.accepted & played.wrong)[1500:].sum() < 0.15 * played.label[1500:].sum()


@pytest.mark.parametrize("on_alarm", ["reject", "adapt"])
def test_an_alarm_for_errors_closes_any_watch_and_ends_after_its_cause(on_alarm):
    own = watch(on_alarm=on_alarm, spot_check_rate=0.3)
    played = played_quickly(own, scores(1000, 1, hidden=0.3))
    assert own.status().alarm == ERRORS and not played.accepted[400:].any()
    played_quickly(own, scores(4000, 2))
    assert own.status().alarm == "" and own.status().accepted > 0.6


def test_an_alarm_from_mistaken_labels_ends_when_they_are_corrected():
    own, table = scored(scores(1000, 1))
    checks = table[table.spot_check]
    own.add_labels(checks.assign(label=-1))
    assert own.status().alarm == ERRORS
    own.add_labels(checks)
    assert own.status().alarm == "" and own.status().labels == len(checks)


def test_a_threshold_ends_when_its_labels_are_forgotten():
    own, table = scored(scores(300, 1, unfamiliar=1.5), spot_check_rate=1)
    own.add_labels(table)
    assert own.add(scores(1500, 2, unfamiliar=1.5)).accepted.mean() > 0.5
    own.add(scores(700, 3, unfamiliar=1.5))
    assert own.status().threshold == own.status().labels == 0


def test_a_single_correction_gives_no_rate():
    own, table = scored(scores(3000, 3), spot_check_rate=0.3)
    own.add_labels(table[table.spot_check & table.accepted & table.wrong][:1])
    assert own.status().error_rate[1:] == (0, 1) and own.by_class().precision.isna().all()


def test_class_weights_undo_the_confusion_matrix():
    # Half of class 1 is predicted as 0. So 5% of predictions of it mean a true share of 10%, where it was 2%.
    labels = np.repeat([0, 1, 1], [980, 10, 10])
    predictions = np.repeat([0, 0, 1], [980, 10, 10])
    weights = class_weights(labels, predictions, np.repeat([0, 1], [95, 5]))
    assert weights[[0, -1]] == pytest.approx([0.9 / 0.98, 5], rel=1e-3)
