"""A run folder of version 3, an audit of version 2 with slices and groups, and an exported file of version 1.

Release 0.2.0 made them, and the values beside them. Never write them again. Executed notebooks, PDFs and the audit's
steps are left out, and the audit's paths were made relative.
"""

import io
import json
import re
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from neuroprofile import Audit, Classifier, ErrorModel
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.page import page_html
from neuroprofile.cli import main
from neuroprofile.study.article import write_report
from neuroprofile.study.folder import Run
from neuroprofile.study.stages import STAGES

STORED = Path(__file__).parent / "version_3"
ANSWERS = json.loads((STORED / "answers.json").read_text())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version 3")
    for name in ("run", "audit"):
        shutil.unpack_archive(STORED / f"{name}.tar.xz", folder, filter="data")
    return folder


def assert_as_then(now, name):
    then = pd.read_csv(STORED / f"{name}_scores.csv")
    assert now.prediction.equals(then.prediction)
    for column in ("confidence", "risk", "unfamiliarity"):
        assert now[column].tolist() == pytest.approx(then[column].tolist(), abs=1e-3), column
    # On another processor an activation can cross the edge of a bin.
    for column in ("distance", "percentile", "p_value", "flagged", "novelty"):
        assert np.isclose(now[column].astype(float), then[column], atol=0.01).mean() > 0.97, column


def exported_outputs(path, images):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images}), strict=True))


def test_the_run_scores_as_it_did(home, capsys):
    np.save(home / "first.npy", np.load(home / "run/data/test_images.npy")[:100])
    assert main(["score", str(home / "run"), str(home / "first.npy"), "--max-error", "0.1"]) == 0
    said = capsys.readouterr()
    now = pd.read_csv(io.StringIO(said.out))
    assert_as_then(now, "run")
    assert now.accepted.equals(pd.read_csv(STORED / "run_scores.csv").accepted)
    # A warning's wording is no stored format. Its limit and its classes are compared, and the figures after it.
    warning_then, figures_then = ANSWERS["run"].split("\n", 1)
    limit_and_classes = re.search(r"\d+ calibration images for [^.]+\.", warning_then)[0]
    assert re.search(
        f"Warning: .* {re.escape(limit_and_classes)} .*flagged more often than intended", said.err
    )
    assert figures_then in said.err


def test_every_stage_of_the_run_stands_and_its_report_is_written_again(home):
    run = Run(home / "run")
    assert all(run.manifest.stands(name) for name in STAGES)
    assert "digits" in write_report(run).read_text(encoding="utf-8")


def test_a_later_release_repeats_the_run_with_its_stored_network(tmp_path, without_kernels, monkeypatch):
    # An editable install reports the version that it was installed with, which may be the one that made the run.
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "99" if name == "neuroprofile" else installed(name))
    shutil.unpack_archive(STORED / "run.tar.xz", tmp_path, filter="data")
    run = tmp_path / "run"
    stored_model = (run / "model.keras").read_bytes()
    settings = "--preset quick --set data=digits width=16 epochs=8 batch_size=32 learning_rate=0.01"
    with without_kernels():
        assert main(["run", "--out", str(run), "--stages", "01", *settings.split()]) == 0
    assert [path.read_bytes() for path in run.glob("networks/*.keras")] == [stored_model]


def test_the_audit_gives_its_figures_tables_and_scores(home):
    audit = Audit.load(home / "audit")
    assert audit.figures == json.loads((home / "audit/audit.json").read_text()) and audit.passed
    slices = audit.table("slices").set_index("slice").accuracy.to_dict()
    assert slices == {name: each["accuracy"] for name, each in audit.figures["slices"]["camera"].items()}
    watch = audit.watch(max_error=0.05)
    assert_as_then(watch.score(np.load(home / "later.npy")), "audit")
    value, low, high = watch.status().accuracy
    value_then, _, high_then = ANSWERS["audit"]["accuracy"]
    assert (value, high) == pytest.approx((value_then, high_then), abs=1e-3)
    # Under an alarm, only labels give a low end.
    assert low == 0 and "Risks have risen." in watch.status().alarm


def test_the_audit_recovers_the_labels_that_its_error_model_did_not_store(home):
    folder = AuditFolder(home / "audit")
    held_out = folder.errors(folder.classifier(layers=True)).held_out_
    assert held_out.wrong.sum() > 5 and held_out.labels.min() == 0
    assert np.array_equal(held_out.labels != held_out.predictions, held_out.wrong)


def test_the_grouped_thresholds_get_the_rule_that_holds(home):
    audit = Audit.load(home / "audit")
    judged = audit.table("outcomes").query("change == 'unchanged' and not fitted_on")
    weights = 1 / judged.groupby("group").group.transform("size")
    for max_error in (0.05, 0.1):
        accepted = judged.risk <= audit.threshold(max_error=max_error)
        assert accepted.mean() > 0.8
        assert np.average(~judged.right[accepted], weights=weights[accepted]) <= max_error


def test_the_exported_file_and_a_new_export_give_the_same_outputs(home):
    images, then = np.load(home / "later.npy"), np.load(STORED / "exported_outputs.npz")
    metadata = onnxruntime.InferenceSession(home / "guarded.onnx").get_modelmeta().custom_metadata_map
    assert metadata == ANSWERS["export"]
    stored = exported_outputs(home / "guarded.onnx", images)
    again = exported_outputs(Audit.load(home / "audit").export(home / "again.onnx", max_error=0.05), images)
    assert list(stored) == list(again) == list(then)
    assert stored["accepted"].tolist() == then["accepted"].tolist()
    for name in ("prediction", "probabilities", "risk", "unfamiliarity"):
        assert stored[name] == pytest.approx(then[name], abs=1e-3), name
        assert again[name] == pytest.approx(then[name], abs=1e-3), name


@pytest.mark.parametrize(("name", "model"), [("run", "model.keras"), ("audit", "model.onnx")])
def test_replay(home, capsys, name, model):
    assert main(["replay", str(home / name / "suite.npz"), "--model", str(home / name / model)]) == 0
    assert capsys.readouterr().out == (STORED / f"{name}_replay.txt").read_text()


def test_a_new_audit_of_the_same_model_is_compared_with_it(home):
    settings = {"input_scale": 1 / 255, "changes": ["rotation", "noise"], "search_size": 20, "copies": 300}
    listing = {"by": ["camera"], "group": "writer", "against": home / "audit", "views": 0}
    now = Audit.run(home / "audit/model.onnx", home / "test/listing.csv", **listing, **settings).figures
    assert now["against"]["newly_wrong"] == now["against"]["worst_slice"] == 0
    assert now["accuracy"] == pytest.approx(Audit.load(home / "audit").figures["accuracy"], abs=0.002)


def test_max_missed_takes_the_labels_from_the_audit_and_is_refused_without_them(home):
    audit = Audit.load(home / "audit")
    assert 0 < audit.threshold(max_error=0.05, max_missed={8: 0.5}) <= audit.threshold(max_error=0.05)
    alone = ErrorModel.load(
        home / "audit/errors.npz", Classifier(home / "audit/model.onnx", input_scale=1 / 255)
    )
    with pytest.raises(ValueError, match="Fit it again"):
        alone.threshold(max_error=0.05, max_missed={8: 0.5})


def test_the_page_of_the_audit_still_draws(home):
    page = page_html(AuditFolder(home / "audit"))
    assert "How accurate is the model?" in page
    assert "An earlier release measured this table" in page and "The watch raised" not in page


def test_the_table_of_the_earlier_watch_keeps_its_figures_and_gains_counts(home):
    audit = Audit.load(home / "audit")
    stored = pd.read_csv(home / "audit/tables/watch.csv")
    table = audit.table("watch")
    pd.testing.assert_frame_equal(table[stored.columns], stored, check_dtype=False)
    assert len(table) and (table.on_alarm == "adapt").all()
    judged = audit.table("outcomes").query("not fitted_on")
    got_through = ~judged.right & (judged.risk <= audit.threshold(max_error=table.max_error[0]))
    assert (
        table.set_index("change").fixed_n_wrong.to_dict()
        == got_through.groupby(judged.change).sum().to_dict()
    )
