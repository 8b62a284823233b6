"""A run and a sweep in format version 1, with the answers that they gave then. Never write them again."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from neuroprofile import Classifier, Monitor
from neuroprofile.cli import main
from neuroprofile.cli.folders import show_explorer
from neuroprofile.study.article import write_report
from neuroprofile.study.folder import Run

STORED = Path(__file__).parent / "version_1"
AS_IT_WAS_MADE = "--preset quick --set data=digits width=16 epochs=8 batch_size=32 learning_rate=0.01"
THEN = pd.read_csv(STORED / "scores.csv")


@pytest.fixture
def run(tmp_path):
    shutil.unpack_archive(STORED / "run.tar.xz", tmp_path, filter="data")
    return tmp_path / "run"


@pytest.fixture
def sweep(tmp_path):
    shutil.unpack_archive(STORED / "sweep.tar.xz", tmp_path, filter="data")
    return tmp_path / "sweep"


@pytest.fixture
def study(without_kernels):
    with without_kernels():
        yield lambda run, *more: main(["run", "--out", str(run), *AS_IT_WAS_MADE.split(), *map(str, more)])


def sections(run):
    page = BeautifulSoup((run / "report.html").read_text(encoding="utf-8"), "html.parser")
    return {part.get("id", "header"): part for part in page.select("header, main > section")}


def exhibits(sections):
    """The words of each figure and table, but for the figure's number and the words that link to its table."""
    parts = (part for section in sections for part in section.select("figure, table"))
    return {" ".join(re.sub(r"Figure \d+|(Its|See the) numbers", "", part.text).split()) for part in parts}


def assert_scores_as_then(run, capsys, columns=("distance", "percentile", "p_value", "flagged")):
    capsys.readouterr()
    assert main(["score", str(run), str(run / "data/test_images.npy")]) == 0
    now = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert now.prediction.equals(THEN.prediction)
    assert now.confidence.tolist() == pytest.approx(THEN.confidence.tolist(), abs=1e-4)
    # On another processor an activation can cross the edge of a bin.
    for column in columns:
        assert np.isclose(now[column], THEN[column], atol=0.01, equal_nan=True).mean() > 0.97, column


def test_score(run, capsys):
    assert_scores_as_then(run, capsys)


def test_replay(run, capsys):
    assert main(["replay", str(run / "suite.npz"), "--model", str(run / "model.keras")]) == 0
    assert capsys.readouterr().out == (STORED / "replay.txt").read_text()


def test_explore(run):
    explorer = show_explorer(run)
    first = THEN.iloc[np.argmax(np.load(run / "data/test_labels.npy") == 0)]
    assert f"{first.confidence:.1%}" in explorer.images.verdict.value
    assert "<img" in explorer.failures.gallery.value
    assert explorer.alert.value == ""


def test_a_new_report_keeps_every_result_and_reads_the_sweep(run, sweep, study, capsys):
    before = sections(run)
    notes = [json.loads(path.read_text(encoding="utf-8")) for path in run.glob("notes/0*.json")]
    (run / "report.html").unlink()
    assert study(run, f"sweep={sweep}", "--stages", "variability") == 0

    after = sections(run)
    text = " ".join(part.text for part in after.values())
    said = [words for note in notes for kind in ("findings", "warnings") for words in note[kind].values()]
    assert len(said) > 20 and [words for words in said if words not in text] == []
    kept = exhibits(before[name] for name in before.keys() - {"variability", "provenance"})
    assert len(kept) > 50 and kept - exhibits(after.values()) == set()
    assert "2 finished runs" in after["variability"].text
    accuracies = pd.read_csv(sweep / "cells.csv").test_accuracy
    assert pd.read_csv(run / "tables/variability_runs.csv").highest.tolist() == [accuracies.max()]
    assert_scores_as_then(run, capsys)


@pytest.mark.parametrize("stages", ["01-03", pytest.param("01-variability", marks=pytest.mark.release)])
def test_run_finishes_with_the_model_that_the_folder_has(run, study, capsys, stages):
    model, history = (run / "model.keras").read_bytes(), (run / "tables/history.csv").read_text()
    assert study(run, "layers=none", "--stages", stages) == 0
    assert model in [path.read_bytes() for path in run.glob("networks/*.keras")]
    assert len(list(run.glob("networks/*.keras"))) == 1
    assert (run / "tables/history.csv").read_text() == history
    identity = json.loads((run / "traces/network.json").read_text())["identity"]
    assert Classifier(run / "model.keras", input_scale=1 / 16).identity() == identity
    if stages != "01-03":
        # The study has fitted a new monitor, and tuned it. An untuned one is the monitor of then.
        assert_scores_as_then(run, capsys, ("distance", "percentile"))
        folder = Run(run)
        seed, test = folder.manifest.records["08_monitor"]["seeds"]["monitor"], folder.trace("test")
        monitor = Monitor(seed=seed).fit(folder.trace("train"), folder.split("train").labels)
        with pytest.warns(match="pooled"):
            monitor.calibrate(test[(folder.table("parts").part == "calibration").to_numpy()])
        assert np.isclose(monitor.p_value(test), THEN.p_value, atol=0.01).mean() > 0.97


def test_the_sweep_has_nothing_left_to_run(sweep, capsys):
    before = {path.name: pd.read_csv(path) for path in sweep.glob("*.csv")}
    assert main(["sweep", str(STORED / "sweep.yml"), "--out", str(sweep)]) == 0
    assert "2 finished earlier, 0 to run" in capsys.readouterr().err
    for name, table in before.items():
        pd.testing.assert_frame_equal(pd.read_csv(sweep / name), table)


def test_the_stored_warnings_reach_the_records_and_damaged_notes_stop_only_the_report(run, capsys):
    for name, record in Run(run).manifest.records.items():
        notes = json.loads((run / f"notes/{name}.json").read_text(encoding="utf-8"))
        assert record["warnings"] == list(notes["warnings"].values())
    (run / "notes/03_density.json").write_text("{")
    assert_scores_as_then(run, capsys)
    with pytest.raises(ValueError, match="is not the file that 03_density wrote"):
        write_report(Run(run))
