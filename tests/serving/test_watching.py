import io

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from neuroprofile import Audit
from neuroprofile.cli import main


@pytest.fixture(scope="module")
def audit(audited):
    return Audit.load(audited.folder)


def test_logged_scores_give_what_the_images_do(audit, held):
    live, later = audit.watch(max_error=0.05), audit.watch(max_error=0.05)
    for images in (held[0][:100], np.rot90(held[0][100:200], axes=(1, 2))):
        table = live.score(images)
        logged = pd.read_csv(io.StringIO(audit.score(images).to_csv(index=False)))
        assert [*table] == [*logged, "accepted", "position", "spot_check", "spot_check_probability"]
        assert table.accepted.equals(later.add(logged).accepted)
    assert live.status().alarm == later.status().alarm != ""
    assert live.history.threshold[1] < live.history.threshold[0] <= audit.threshold(max_error=0.05)


def test_noise_and_blank_frames_get_a_high_risk(audit):
    noise = np.random.default_rng(1).integers(256, size=(300, 8, 8, 1))
    blank = np.zeros((6, 8, 8, 1), int) + np.arange(0, 256, 51)[:, None, None, None]
    risks = audit.score(np.concatenate([noise, blank])).risk
    assert risks[:300].median() > 0.95 and risks[300:].min() > 0.5
    assert audit.watch(max_error=0.05).score(noise).accepted.mean() < 0.02


def test_the_command_marks_what_is_accepted_and_gates_on_the_low_end(audited, audit, held, tmp_path, capsys):
    def scored(images, *flags):
        np.save(tmp_path / "new.npy", images)
        status = main(
            ["score", str(audited.folder), str(tmp_path / "new.npy"), "--max-error", "0.05", *flags]
        )
        return status, *capsys.readouterr()

    status, table, said = scored(held[0], "--require", "accuracy>=0.75")
    expected = (watch := audit.watch(max_error=0.05)).score(held[0]).accepted
    assert status == 0 and pd.read_csv(io.StringIO(table)).accepted.equals(expected) and "Alarm: none" in said
    assert scored(held[0], "--require", f"accuracy>={watch.status().accuracy.value - 0.005}")[0] == 1
    status, _, said = scored(255 - held[0], "--require", "accuracy>=0.1")
    assert status == 1 and "accuracy: unknown" in said and "unfamiliar" in said
    assert scored(held[0], "--require", "accuracy>=0.99", "--require", "accuracy>=0.1")[0] == 1
    assert scored(held[0], "--require", "")[0] == 2 and scored(held[0], "--max-error", "1")[0] == 0
    assert scored(held[0], "--require", "worst_class>=0.5")[0] == 2


def test_the_page_sets_a_watch_beside_the_fixed_threshold(audited, audit):
    table, judged = audit.table("watch").set_index("change"), audit.table("outcomes").query("not fitted_on")
    fixed = (judged.risk <= audit.threshold(max_error=table.max_error.iloc[0])).groupby(judged.change).mean()
    assert (
        table.fixed_accepted.to_dict() == fixed.to_dict() and (table.accepted <= table.fixed_accepted).all()
    )
    got_through = judged[(judged.risk <= audit.threshold(max_error=table.max_error.iloc[0]))]
    assert table.fixed_n_wrong.to_dict() == (~got_through.right).groupby(got_through.change).sum().to_dict()
    assert (table.n_wrong <= table.fixed_n_wrong).all() and (table.on_alarm == "reject").all()
    page = BeautifulSoup((audited.folder / "report.html").read_text(encoding="utf-8"), "html.parser")
    shown = [row.td.text for row in page.select("#table-watch tbody tr")]
    assert table.index[0] == "unchanged" and shown == ["(no transformation)", *table.index[1:]]


def test_too_few_images_for_the_target_say_how_many_it_takes(audit, held):
    with pytest.warns(UserWarning, match="or an audit of [0-9,]+ test inputs"):
        watch = audit.watch(max_error=0.002)
    assert not watch.score(held[0][:5]).accepted.any()
