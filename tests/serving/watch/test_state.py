import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from made_up_streams import scores, validated_record, watch

from neuroprofile.serving.watch.replay import replayed

FROZEN = pd.concat([scores(1, 9)] * 40)
STREAM = pd.concat(
    [scores(400, 1), FROZEN, scores(300, 2, classes=[4]), scores(1500, 3, harder=1.5), scores(600, 4)],
    ignore_index=True,
)


@pytest.mark.parametrize("on_alarm", ["reject", "adapt"])
def test_a_watch_that_is_saved_and_resumed_again_and_again_is_the_same_watch(tmp_path, on_alarm):
    path = tmp_path / "watch.json"
    live = watch(on_alarm=on_alarm)
    watch(on_alarm=on_alarm).save(path)
    waiting = live.add(STREAM[:0])
    for start in range(0, len(STREAM), 215):
        resumed = watch(on_alarm=on_alarm, resume=path)
        assert repr(resumed.status()) == repr(live.status())
        tables = [own.add(STREAM[start : start + 215]) for own in (live, resumed)]
        pd.testing.assert_frame_equal(*tables, check_exact=True)
        for own in (live, resumed):
            own.add_labels(waiting[waiting.spot_check])
        waiting = tables[0]
        resumed.save(path)
    pd.testing.assert_frame_equal(resumed.history, live.history, check_exact=True)
    pd.testing.assert_frame_equal(resumed.by_class(), live.by_class(), check_exact=True)
    assert live.history.alarm.nunique() >= 4 and live.history.labels.max() > 30
    assert "NaN" not in path.read_text() and list(tmp_path.iterdir()) == [path]


def test_a_log_in_one_call_gives_the_alarm_and_the_spot_checks_of_the_live_watch():
    live = watch()
    played = replayed(live, STREAM[:1500])
    restarted = watch()
    again = restarted.add(played)
    assert restarted.status().alarm == live.status().alarm != ""
    assert again.spot_check.equals(played.spot_check) and set(again) == set(played)


@pytest.mark.parametrize(
    ("options", "edit", "cause"),
    [
        ({"held_out": validated_record(1)}, str, "another audit"),
        ({"max_error": 0.05}, str, "saved with max_error=0.02, not 0.05"),
        ({"max_missed": {1: 0.5}}, str, "saved with max_missed=None"),
        ({}, lambda text: text[:-100], "damaged"),
        ({}, lambda text: text.replace('"is_raised": true', '"is_raised": false'), "damaged"),
        ({}, lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
        ({}, lambda text: json.dumps([1]), "not a saved watch"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, options, edit, cause):
    path = tmp_path / "watch.json"
    own = watch()
    own.add(scores(100, 1, harder=4))
    own.save(path)
    path.write_text(edit(path.read_text()))
    with pytest.raises(ValueError, match=cause):
        watch(resume=path, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"resume": "no such file.json"}, "does not exist"),
        ({"on_alarm": "ignore"}, "one of reject, adapt"),
        ({"spot_check_rate": 5}, "at most 1"),
        ({"spot_check_rate": -0.1}, "spot_check_rate"),
    ],
)
def test_bad_arguments_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        watch(**options)


def test_threads_lose_no_row_and_memory_does_not_grow(monkeypatch):
    monkeypatch.setattr("neuroprofile.serving.watch.watch.MAX_HISTORY", 20)
    own = watch()
    own.add(scores(200, 0, harder=5))
    sizes = []
    positions = []
    for _ in range(2):
        with ThreadPoolExecutor(4) as pool:
            for table in pool.map(own.add, (scores(100, seed) for seed in range(50))):
                positions += table.position.tolist()
        sizes.append(len(pickle.dumps(own)))
    assert sorted(positions) == list(range(200, 10_200))
    assert own.history.images.iloc[-1] == 10_200 and own.history.alarm[0] and sizes[1] < sizes[0] + 1000


def test_logged_scores_are_checked_and_a_missing_risk_is_not_accepted():
    own = watch()
    row = {"risk": [0.001, np.nan], "unfamiliarity": [0, 0], "prediction": [0, 1]}
    assert own.add(row).accepted.tolist() == [True, False] and own.add(scores(0, 0)).empty
    for bad, cause in (({"risk": [0.1]}, "lack unfamiliarity"), (row | {"risk": [0, 7]}, "Row 1")):
        with pytest.raises(ValueError, match=cause):
            own.add(bad)
    assert own.position == 2


def test_the_index_of_a_table_is_kept_even_with_duplicates():
    table = scores(4, 0).set_axis([7, 7, 3, 3])
    assert watch().add(table).index.tolist() == [7, 7, 3, 3] and "accepted" not in table
