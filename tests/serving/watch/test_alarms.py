import numpy as np
import pandas as pd
import pytest
from made_up_streams import (
    USUAL,
    evidence,
    excess_errors,
    record_of,
    scores,
    validated_record,
    watch,
    with_defects,
)

from neuroprofile.detectors.shift import Shift
from neuroprofile.serving.watch.alarms import ShiryaevRoberts, rank_gains
from neuroprofile.serving.watch.replay import replayed, rows_until_alarm
from neuroprofile.serving.watch.stream import CLASS_SHARES, RISKS, STUCK, UNFAMILIAR


def test_the_capital_is_the_sum_of_the_likelihood_ratios_since_every_start():
    gains = np.random.default_rng(0).uniform(0.5, 1.5, (30, 2))
    test = ShiryaevRoberts(2)
    for position, row in enumerate(gains):
        test.update(row, position)
    assert test.capital == pytest.approx(sum(gains[start:].prod(axis=0) for start in range(30)))


def test_no_bet_gains_on_uniform_ranks():
    assert rank_gains(np.inf).mean(axis=0) == pytest.approx([1, 1])
    assert (rank_gains(300).mean(axis=0) < 1).all() and rank_gains(300).min() > 0


def test_usual_inputs_get_the_certified_threshold():
    stream = scores(3000, 1)
    played = replayed(watch(), stream)
    assert rows_until_alarm(played) is None
    assert played.accepted.tolist() == (stream.risk <= USUAL.threshold(0.02)).tolist()


@pytest.mark.parametrize(("shift", "reason"), [({"harder": 2.5}, RISKS), ({"unfamiliar": 1.5}, UNFAMILIAR)])
def test_nothing_is_accepted_from_a_shift_until_the_recovery(shift, reason):
    own = watch()
    own.add(scores(500, 1))
    played = replayed(own, scores(2000, 2, hidden=0.3, **shift))
    assert rows_until_alarm(played) <= 50 and set(played.alarm[50:]) == {reason}
    assert not played.accepted[played.alarm != ""].any() and excess_errors(played) <= 10
    assert own.status().threshold == own.status().accuracy.low == 0
    own.add(scores(700, 3))
    assert own.status().alarm == "" and own.status().threshold == USUAL.threshold(0.02)


def test_a_call_that_raises_the_alarm_accepts_nothing_of_the_shift():
    assert not watch().add(scores(500, 2, harder=1)).accepted.any()
    table = watch().add(pd.concat([scores(2000, 1), scores(300, 2, harder=2.5)]))
    assert table.accepted[:1700].mean() > 0.6 and not table.accepted[2000:].any()


@pytest.mark.parametrize("seed", range(3))
def test_a_slight_shift_raises_one_alarm_that_stays(seed):
    stream = pd.concat([scores(5000, seed), scores(1000, [seed, 1], harder=4)]).sample(frac=1, random_state=0)
    is_raised = replayed(watch(), stream).alarm != ""
    assert is_raised.is_monotonic_increasing and is_raised.iloc[700]


def test_adapting_guesses_a_threshold_under_the_alarm():
    own = watch(on_alarm="adapt")
    own.add(scores(200, 1))
    stream = scores(2000, 2, harder=2.5)
    played = replayed(own, stream)
    assert stream.wrong[stream.risk <= USUAL.threshold(0.02)].mean() > 0.03
    assert own.status().alarm == RISKS
    assert played.wrong[played.accepted].mean() < 0.025 and played.accepted.mean() > 0.04


def test_adapting_rejects_a_few_unfamiliar_inputs_however_sure_they_seem():
    odd = scores(200, 2, harder=-2, unfamiliar=5, hidden=1)
    own = watch(on_alarm="adapt")
    own.add(scores(200, 3))
    played = replayed(own, pd.concat([scores(1800, 1), odd]).sample(frac=1, random_state=0))
    assert played.wrong[played.accepted].mean() < 0.03 and played.accepted.mean() > 0.5


def among_classes(n_classes, n, seed):
    table = scores(n, seed)
    offsets = np.random.default_rng(0).normal(0, 1.5, n_classes)
    table["prediction"] = np.random.default_rng([seed, 1]).integers(n_classes, size=n)
    table["label"] = np.where(table.wrong, -1, table.prediction)
    return table.assign(unfamiliarity=table.unfamiliarity + offsets[table.prediction])


@pytest.mark.parametrize(
    ("n_classes", "n_held_out", "n_frames"), [(5, 300, 1), (1000, 2500, 1), (5, 2500, 5)]
)
def test_false_alarms_are_rare_with_few_held_out_inputs_many_classes_or_video(
    n_classes, n_held_out, n_frames
):
    n_alarms = 0
    for seed in range(5):
        own = watch(
            record_of(among_classes(n_classes, n_held_out, seed)), 0.05, [*map(str, range(n_classes))]
        )
        scenes = among_classes(n_classes, 5000 // n_frames, 100 + seed)
        stream = scenes.loc[scenes.index.repeat(n_frames)]
        noise = np.random.default_rng(seed).normal(0, 0.05, len(stream))
        stream = stream.assign(unfamiliarity=stream.unfamiliarity + noise)
        for start in range(0, len(stream), 250):
            own.add(stream.iloc[start : start + 250])
        n_alarms += own.history.alarm.any()
    assert n_alarms == 0


def test_classes_that_come_one_after_another_do_not_look_like_a_shift():
    own = watch(record_of(among_classes(100, 500, 1)), 0.05, [*map(str, range(100))])
    played = replayed(own, among_classes(100, 3000, 2).sort_values("prediction"))
    assert set(played.alarm) <= {"", CLASS_SHARES}


def test_a_call_that_is_sorted_by_class_gets_the_certified_threshold():
    stream = scores(3000, 1).sort_values("label", kind="stable")
    assert watch().add(stream).accepted.equals(stream.risk <= USUAL.threshold(0.02))


@pytest.mark.parametrize("loop", [1, 3])
def test_a_stuck_stream_counts_once_and_raises_the_alarm(loop):
    own = watch()
    own.add(scores(500, 1))
    before = own.status().accuracy
    frames = scores(loop, 2).assign(risk=1e-4)
    frozen = pd.concat([frames] * 100)
    own.add(frozen[:20])
    assert own.status().accuracy == pytest.approx(before, abs=0.002)
    assert not own.add(frozen[20:]).accepted.any()
    assert own.status().alarm == STUCK and np.isnan(own.status().accuracy.value)
    assert own.add(scores(100, 3)).accepted[10:].mean() > 0.6 and own.status().alarm == ""


def test_one_hard_class_keeps_the_watch_open_and_within_the_target():
    own = watch()
    own.add(scores(200, 1))
    played = replayed(own, scores(1500, 2, classes=[4]))
    status = own.status()
    assert status.alarm == CLASS_SHARES and status.accepted > 0.5
    assert played.wrong[played.accepted].mean() < 0.03
    assert 0.5 < status.accuracy.low < 1 - played.wrong.mean() < status.accuracy.high


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_that_grows_does_not_break_the_target(seed):
    held_out = record_of(with_defects(5000, seed, 0.02))
    own = watch(held_out, names=["good", "defect"])
    assert replayed(own, with_defects(1000, [seed, 1], 0.02)).accepted.mean() > 0.8
    stream = with_defects(3000, [seed, 2], 0.12)
    assert stream.wrong[stream.risk <= held_out.threshold(0.02)].mean() > 0.05
    assert excess_errors(replayed(own, stream)) <= 20 and CLASS_SHARES in own.status().alarm


def test_max_missed_limits_the_members_that_pass_as_another_class():
    held_out = record_of(with_defects(10_000, 0, 0.03))
    stream = with_defects(10_000, 1, 0.03)
    shares = []
    for max_missed in (None, {1: 0.1}):
        table = watch(held_out, names=["good", "defect"], max_missed=max_missed).add(stream)
        shares.append((table.accepted & table.wrong).sum() / table.label.sum())
    assert shares[0] > 0.4 and 0.02 < shares[1] <= 0.1


def test_the_interval_without_labels_holds_on_usual_inputs_and_allows_for_ood_inputs():
    n_held = 0
    for seed in range(40):
        batch = scores(300, 100 + seed)
        _, low, high = Shift(validated_record(seed, 500), evidence(batch)).accuracy()
        n_held += low <= 1 - batch.wrong.mean() <= high and high - low < 0.2
    assert n_held >= 36
    mixed = pd.concat([scores(1400, 1), scores(600, 2, harder=4, hidden=1)])
    assert Shift(USUAL, evidence(mixed)).accuracy().low <= 1 - mixed.wrong.mean()
