"""A run folder of version 2, an audit of version 1 and a suite of version 3, with the answers that they gave.

Release 0.1.0 made them. Never write them again. Executed notebooks, PDFs and the audit's steps are left out.
"""

import copy
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

from neuroprofile import Audit, Classifier
from neuroprofile.cli import main
from neuroprofile.study.article import write_report
from neuroprofile.study.folder import Run
from neuroprofile.study.stages import STAGES

STORED = Path(__file__).parent / "version_2"
ANSWERS = json.loads((STORED / "answers.json").read_text())


@pytest.fixture
def home(tmp_path):
    for name in ("run", "audit"):
        shutil.unpack_archive(STORED / f"{name}.tar.xz", tmp_path, filter="data")
    return tmp_path


def assert_as_then(now, name):
    then = pd.read_csv(STORED / f"{name}_scores.csv")
    assert list(now) == list(then) and now.prediction.equals(then.prediction)
    for column in ("confidence", "risk"):
        assert now[column].tolist() == pytest.approx(then[column].tolist(), abs=1e-4)
    # On another processor an activation can cross the edge of a bin.
    for column in ("distance", "percentile", "p_value", "flagged", "novelty"):
        assert np.isclose(now[column].astype(float), then[column], atol=0.01).mean() > 0.97, column


@pytest.mark.parametrize("name", ["run", "audit"])
def test_score(home, capsys, name):
    np.save(home / "first.npy", np.load(home / "run/data/test_images.npy")[:100])
    assert main(["score", str(home / name), str(home / ("first.npy" if name == "run" else "later.npy"))]) == 0
    said = capsys.readouterr()
    assert_as_then(pd.read_csv(io.StringIO(said.out)), name)
    assert ANSWERS[name].partition("(")[0] in said.err and "lacks what a watch needs" in said.err


def test_an_audit_in_python(home):
    audit = Audit.load(home / "audit")
    assert audit.figures == json.loads((home / "audit/audit.json").read_text())
    assert_as_then(audit.score(np.load(home / "later.npy")), "audit")
    for max_error, then in ANSWERS["thresholds"].items():  # by a rule that held less often than it said
        assert audit.threshold(max_error=float(max_error)) <= then
    assert audit.threshold(max_error=0.05) > 0
    with pytest.raises(ValueError, match="Repeat the audit"):
        audit.watch()


def test_a_model_with_two_heads_is_still_read_at_its_first(home):
    model = onnx.load(home / "audit/model.onnx")
    head = copy.deepcopy([node for node in model.graph.node if node.op_type in ("Gemm", "MatMul")][-1])
    head.name = head.output[0] = "twin"
    model.graph.node.append(head)
    model.graph.output.append(onnx.ValueInfoProto(name="twin", type=model.graph.output[0].type))
    onnx.save(model, path := home / "two.onnx")
    images = np.load(home / "later.npy")
    with pytest.raises(ValueError, match="which classifies"):
        Classifier(path).trace(images)
    assert_as_then(Audit.load(home / "audit", model=path).score(images), "audit")


def test_replay(home, capsys):
    suites = {"run": (home / "run/suite.npz", "model.keras"), "audit": (STORED / "suite.npz", "model.onnx")}
    for name, (suite, model) in suites.items():
        assert main(["replay", str(suite), "--model", str(home / name / model)]) == 0
        assert capsys.readouterr().out == (STORED / f"{name}_replay.txt").read_text()


def test_a_new_audit_of_the_same_model_meets_the_same_copies_and_gives_the_same_answers(home):
    settings = {"input_scale": 1 / 255, "changes": ["rotation", "noise"], "search_size": 20, "copies": 300}
    now = Audit.run(home / "audit/model.onnx", home / "test.npz", against=home / "audit", **settings).figures
    then = Audit.load(home / "audit").figures
    assert (now["accuracy"], now["changes"]) == (then["accuracy"], then["changes"])
    assert now["against"]["newly_wrong"] == 0


def test_every_stage_of_the_run_stands_and_its_report_is_written_again(home):
    run = Run(home / "run")
    assert [name for name in STAGES if not run.manifest.stands(name)] == ["variability"]
    assert '<section id="errors">' in write_report(run).read_text(encoding="utf-8")
    run.manifest.save()
    assert Run(run.folder).manifest.first_missing("10_errors", "06_figures") is None
