"""On made-up scores, whose true chance of an error is known."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores
from neuroprofile.detectors.shift import Shift, with_validation
from neuroprofile.serving.score_log import LOGGED
from neuroprofile.serving.watch import Watch, replayed
from neuroprofile.stats.acceptance import images_needed, safe_threshold


def scores(n, seed, harder=0.0, stranger=0.0, hidden=0.0, classes=range(5)):
    """Class k is harder than class k - 1. `hidden` adds errors that the risk does not show, all to class 0."""
    generator = np.random.default_rng(seed)
    prediction = generator.choice(classes, n)
    risk = expit(generator.normal(-5 + harder + 0.5 * prediction, 2))
    wrong, lost = generator.random(n) < risk, generator.random(n) < hidden
    table = {
        "risk": risk,
        "unfamiliarity": generator.normal(stranger, 1, n),
        "prediction": prediction * ~lost,
    }
    return pd.DataFrame(table).assign(wrong=wrong | lost)


def evidence(table):
    return RiskScores(*(table[name].to_numpy() for name in LOGGED))


def record_of(table):
    return HeldOutRecord.of(evidence(table), np.where(table.wrong, -1, table.prediction))


def baseline(seed=0, n=2000):
    table = pd.concat([scores(n, seed), *(scores(600, [seed, k], k / 2, k / 8) for k in range(1, 5))])
    families = [n + 600 * k + np.arange(600) for k in range(4)]
    return with_validation(record_of(table[:n]), evidence(table), table.wrong.to_numpy(), families)


def watch(held=None):
    return Watch(held or USUAL, 0.02, [True] * 5, pd.DataFrame)


USUAL = baseline()


def test_usual_images_get_nearly_the_fixed_threshold():
    stream = scores(3000, 1)
    accepted, rung = replayed(watch(), stream[:0], stream)
    assert rung is None and stream.wrong[accepted].mean() <= 0.02
    assert accepted.mean() > 0.95 * (stream.risk <= USUAL.threshold(0.02)).mean() > 0.5


def test_easier_images_get_the_fixed_threshold():
    (own := watch()).add(scores(2000, 1, harder=-1))
    assert own.status().threshold == USUAL.threshold(0.02)


def test_the_order_within_a_large_call_rings_no_alarm():
    (own := watch()).add(scores(3000, 1).sort_values("risk"))
    assert own.status().alarm == ""


def test_it_closes_and_rings_on_a_shift_and_opens_again():
    own, stream = watch(), scores(2000, 2, harder=2.5)
    accepted, rung = replayed(own, scores(200, 1), stream)
    assert stream.wrong[stream.risk <= USUAL.threshold(0.02)].mean() > 0.03
    assert rung <= 100 and stream.wrong[accepted].mean() < 0.025 and accepted.mean() > 0.04
    assert own.status().alarm == "Risks have risen."
    replayed(own, stream[:0], scores(300, 3))
    assert own.status().alarm == "" and own.status().accepted > 0.6
    assert [*own.history.images] == [*range(200, 2501, 25)]


def test_sure_and_wrong_answers_are_caught_by_their_company():
    own, stream = watch(), scores(1000, 2, stranger=1.5, hidden=0.7)
    assert replayed(own, scores(200, 1), stream)[0].mean() < 0.03
    alarm, (value, low, high), *_ = own.status()
    assert "unfamiliar" in alarm and "shares" in alarm
    assert (low, high) == (0, 1) and value == pytest.approx(1 - stream.wrong.mean(), abs=0.15)


def test_a_few_unfamiliar_images_are_not_accepted_however_sure_they_seem():
    odd = scores(200, 2, harder=-2, stranger=5).assign(wrong=True)
    stream = pd.concat([scores(1800, 1), odd]).sample(frac=1, random_state=0)
    accepted = replayed(watch(), scores(200, 3), stream)[0]
    assert stream.wrong[accepted].mean() < 0.03 and accepted.mean() > 0.5


def test_many_classes_that_differ_may_come_one_after_another():
    def by_class(n, seed):
        table, offsets = scores(n, seed), np.random.default_rng(0).normal(0, 1.5, 100)
        table["prediction"] = np.random.default_rng([seed, 1]).integers(100, size=n)
        return table.assign(unfamiliarity=table.unfamiliarity + offsets[table.prediction])

    held = record_of(table := by_class(500, 1))
    own = Watch(held, 0.05, [True] * 100, pd.DataFrame)
    replayed(own, table[:0], by_class(5000, 2).sort_values("prediction"))
    assert not own.history.alarm.str.contains("Risks|unfamiliar").any() and own.history.accuracy.min() > 0.75


def test_one_hard_class_is_no_loss_of_accuracy():
    own, stream = watch(), scores(1500, 2, classes=[4])
    replayed(own, scores(200, 1), stream)
    alarm, (_, low, high), *_ = own.status()
    assert alarm == "The predicted classes' shares have moved." and 0.5 < low < 1 - stream.wrong.mean() < high


def test_false_alarms_are_rare_over_long_streams_even_with_few_held_out_images():
    def rings(seed):
        (own := watch(baseline(seed, 300))).add(scores(10_000, 100 + seed))
        return bool(own.status().alarm)

    assert sum(map(rings, range(20))) <= 1


def test_the_interval_holds_on_usual_images_and_allows_for_strangers_among_them():
    held = 0
    for seed in range(40):
        _, low, high = Shift(baseline(seed, 500), evidence(batch := scores(300, 100 + seed))).accuracy()
        held += low <= 1 - batch.wrong.mean() <= high and high - low < 0.2
    assert held >= 36
    mixed = pd.concat([scores(1400, 1), scores(600, 2, harder=4).assign(wrong=True)])
    assert Shift(USUAL, evidence(mixed)).accuracy().low <= 1 - mixed.wrong.mean()


def test_threads_lose_no_image_and_memory_does_not_grow(monkeypatch):
    monkeypatch.setattr("neuroprofile.serving.watch._MOST_ROWS", 20)
    own, sizes = watch(), []
    own.add(scores(200, 0, harder=5))
    for count in (40, 200):
        with ThreadPoolExecutor(4) as pool:
            assert sum(map(len, pool.map(own.add, (scores(25, seed) for seed in range(count))))) == 25 * count
        sizes.append(len(pickle.dumps({name: x for name, x in vars(own).items() if name != "_lock"})))
    assert own.history.images.iloc[-1] == 6200 and own.history.alarm[0] and sizes[1] < sizes[0] + 500


def test_logged_scores_are_checked_and_a_missing_risk_is_not_accepted():
    own, row = watch(), {"risk": [0.001, np.nan], "unfamiliarity": [0, 0], "prediction": [0, 1]}
    assert [*own.add(row).accepted] == [True, False] and own.add(scores(0, 0)).empty
    for bad, cause in (({"risk": [0.1]}, "lack unfamiliarity"), (row | {"risk": [0, 7]}, "Row 1")):
        with pytest.raises(ValueError, match=cause):
            own.add(bad)
    assert own.history.images.iloc[-1] == 2


def test_a_threshold_worked_by_hand():
    def threshold(wrong_at, n):
        return safe_threshold(np.arange(1, n + 1), np.arange(1, n + 1) == wrong_at, 0.1)

    # 0.9^29 is the first power under 0.05. One error takes 46 images, so the tests stop before an earlier one.
    assert [threshold(0, 28), threshold(0, 29), threshold(36, 57), threshold(46, 57)] == [None, 29, 35, 57]
    assert threshold(1, 120) == 120  # more images get later starts


@pytest.mark.parametrize("n", [300, 3000])
def test_the_threshold_misses_at_most_one_time_in_twenty(n):
    # The error rate under a score t is 0.04 + t / 50, so it passes 5% at one half, and slowly: the hard case.
    generator, misses = np.random.default_rng(0), 0
    for _ in range(1000):
        values = generator.random(n)
        misses += (safe_threshold(values, generator.random(n) < 0.04 + values / 25, 0.05) or 0) > 0.5
    assert misses <= 50


def test_as_many_images_as_it_asks_for_do_show_a_threshold():
    few = scores(100, 0)
    assert safe_threshold(few.risk.to_numpy(), few.wrong.to_numpy(), 0.02) is None
    more = [scores(images_needed(few.risk, few.wrong, 0.02), seed) for seed in range(20)]
    assert sum(safe_threshold(x.risk.to_numpy(), x.wrong.to_numpy(), 0.02) is not None for x in more) >= 14
    assert images_needed(np.full(100, 0.3), np.arange(100) % 3 == 0, 0.02) is None
