"""Figures by class, and `max_missed`, for a model that lets many of its 3% of defects through."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy.stats import binomtest

from neuroprofile import Audit
from neuroprofile.cli import main
from neuroprofile.stats.class_acceptance import by_class

DEFECT = "<b>de=fect"
SPOT = 45 * (np.arange(64) % 16 == 5)  # which a defect adds to the pixels
NOISE = 35


def parts(n_ok, n_defects, seed):
    labels = np.repeat([0, 1], [n_ok, n_defects])
    pixels = np.random.default_rng(seed).normal(110, NOISE, (len(labels), 64)) + labels[:, None] * SPOT
    return pixels.clip(0, 255).astype(np.uint8).reshape(-1, 8, 8, 1), labels


@pytest.fixture(scope="module")
def audit(audited):
    """Of the Bayes classifier, whose hidden layer passes four of the pixels on."""
    slopes = SPOT[SPOT > 0] / NOISE**2
    intercept = np.log(3 / 97) - slopes @ (110 + SPOT[SPOT > 0] / 2)
    weights = [255 * np.eye(64)[:, SPOT > 0], np.zeros(4), np.c_[np.zeros(4), slopes], [0, intercept]]
    quick = {"changes": ["noise"], "search_size": 2, "copies": 200, "errors_size": 200, "views": 0}
    return Audit.run(
        audited.model.sibling("defects", weights).path,
        parts(2910, 90, seed=0),
        classes=["ok", DEFECT],
        input_scale=1 / 255,
        require=[f"classes.{DEFECT}.missed<=0.1", "classes.ok.wrong_high<=0.05"],
        **quick,
    )


def page_of(folder):
    return BeautifulSoup((folder / "report.html").read_text(encoding="utf-8"), "html.parser")


def test_the_figures_are_those_of_the_outcomes_and_can_be_gated(audit):
    rows = audit.table("outcomes").query("change == 'unchanged' and not fitted_on")
    accepted = rows.risk <= audit.threshold(max_error=audit.table("class_acceptance").max_error[0])
    for label, name in enumerate(["ok", DEFECT]):
        figures = audit.figures["classes"][name]
        flags = {
            "accepted": accepted[rows.prediction == label],
            "wrong": ~rows.right[accepted & (rows.prediction == label)],
            "missed": (accepted & ~rows.right)[rows.label == label],
        }
        for key, each in flags.items():
            interval = binomtest(each.sum(), len(each)).proportion_ci(method="wilson")
            reported = [figures[key + end] for end in ("", "_low", "_high")]
            assert reported == pytest.approx([each.mean(), *interval])
    assert [gate["passed"] for gate in audit.figures["gates"]] == [False, True]


def test_the_first_screen_names_the_class_and_the_remedy(audit, audited):
    page = page_of(audit.folder)
    notice = page.select_one("#summary #class-notice").text
    missed = audit.figures["classes"][DEFECT]["missed"]
    assert (
        f"really {DEFECT}, {missed:.0%} are accepted" in notice
        and f"max_missed={{'{DEFECT}': 0.1}}" in notice
    )
    first_row = [cell.text for cell in page.select("#table-class_acceptance td")[:2]]
    assert first_row[0] == DEFECT and first_row[1].startswith(f"{missed:.1%} (")

    balanced = page_of(audited.folder)
    assert balanced.select("#table-class_acceptance td") and not balanced.select("#class-notice")


def test_the_images_of_a_group_count_as_one():
    # Of 40 members of class 1, 12 are accepted as class 0.
    rows = pd.DataFrame({"label": np.repeat([0, 1], [960, 40]), "prediction": np.repeat([0, 1], [972, 28])})
    apart = by_class(rows.assign(accepted=True, group=rows.index), 3, max_error=0.02)
    together = by_class(rows.assign(accepted=True, group=rows.index // 10), 3, max_error=0.02)
    assert apart.missed[:2].tolist() == together.missed[:2].tolist() == [0, 0.3]
    assert together.missed_high[1] == pytest.approx(binomtest(2, 4).proportion_ci(method="wilson").high)
    assert apart.often_missed.tolist() == [False, True, False] and not together.often_missed.any()
    assert apart.mostly[0] == 1 and apart.loc[2, ["accepted", "wrong", "missed"]].isna().all()


def test_max_missed_holds_on_new_defects(audit):
    scores = audit.score(parts(0, 2000, seed=1)[0])

    def missed(**limits):
        return ((scores.prediction == 0) & (scores.risk <= audit.threshold(max_error=0.05, **limits))).mean()

    assert 0 < missed(max_missed={DEFECT: 0.2}) == missed(max_missed={1: 0.2}) <= 0.2 < missed()


def test_too_few_members_accept_nothing_and_the_warning_counts_them(audit):
    # 0.95^59 is the first power under 5%.
    needed = "at least 59 held-out images, or an audit with 118"
    with pytest.warns(match=f"45 held-out images of class '{DEFECT}'.* {needed}"):
        assert audit.threshold(max_error=0.05, max_missed={DEFECT: 0.05}) == 0


def test_the_command_exports_that_threshold_and_records_the_limits(audit, tmp_path, capsys):
    command = ["export", str(audit.folder), "--out", str(tmp_path / "g.onnx"), "--max-error", "0.05"]
    assert main([*command, "--max-missed", f"{DEFECT}=0.2", "--max-missed", "ok=0.5"]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "g.onnx")
    facts = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert facts["max_missed"] == {DEFECT: 0.2, "ok": 0.5}
    assert facts["threshold"] == audit.threshold(max_error=0.05, max_missed=facts["max_missed"])
    risks, accepted = session.run(["risk", "accepted"], {"images": parts(100, 100, seed=2)[0]})
    assert np.array_equal(accepted, risks <= facts["threshold"])

    for bad, message in (("dent=0.1", "no class of this model"), ("ok=10", "at most 1")):
        assert main([*command, "--max-missed", bad]) == 2 and message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*command, "--max-missed", "0.1"])
    assert "as in defect=0.1" in capsys.readouterr().err
