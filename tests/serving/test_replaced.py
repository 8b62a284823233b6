"""A folder that is audited again, while a job or a loaded audit still stands for the first audit."""

import shutil
from html import escape
from types import SimpleNamespace

import numpy as np
import pytest

from neuroprofile import Audit
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.cli import main
from neuroprofile.serving import bulk
from neuroprofile.storage import files

REPLACED = "was replaced or removed after it was opened"
SMALL = {"changes": ["noise"], "search_size": 2, "views": 0, "copies": 300}


@pytest.fixture(scope="module")
def second(audited, tmp_path_factory):
    """An audit of another model."""
    folder = tmp_path_factory.mktemp("second")
    model = audited.model.rounded(3)
    audited.run(folder, model=model.path, test=audited.home / "test", **SMALL)
    return SimpleNamespace(folder=folder, model=model)


@pytest.fixture
def folder(audited, tmp_path):
    return shutil.copytree(audited.folder, tmp_path / "audit")


@pytest.fixture
def audit_again(folder, second):
    return lambda: shutil.copytree(second.folder, folder, dirs_exist_ok=True)


def test_a_worker_that_finds_another_audit_fails_the_job(audited, folder, audit_again, monkeypatch, capsys):
    scorer_class = bulk.Scorer

    def load_then_replace(run, model):
        scorer = scorer_class(run, model)
        audit_again()
        return scorer

    monkeypatch.setattr("neuroprofile.cli.nightly.Scorer", load_then_replace)
    out = folder.with_name("scores.csv")
    assert main(["score", str(folder), str(audited.home / "test"), "--out", str(out), "--workers", "1"]) == 2
    assert "A worker cannot load the audit that this job began with" in capsys.readouterr().err
    assert not out.exists()


def test_a_worker_refuses_another_model_at_the_same_path(audited, second, folder, tmp_path):
    model = shutil.copy(audited.model.path, tmp_path / "model.onnx")
    job = bulk.Job.of(AuditFolder(folder), str(model))
    shutil.copy(second.model.path, model)
    with pytest.raises(ValueError, match=r"A worker cannot load .* is not the model"):
        bulk._loaded(job)


def test_a_job_knows_the_code_of_its_model(folder, tmp_path):
    code = tmp_path / "net.py"
    code.write_text("SHIFT = 0")
    job = bulk.Job.of(AuditFolder(folder), f"{code}:load")
    assert bulk.Job.of(AuditFolder(folder), f"{code}:load") == job
    code.write_text("SHIFT = 1")
    assert bulk.Job.of(AuditFolder(folder), f"{code}:load") != job


def test_a_loaded_audit_never_gives_its_successors_results(audited, folder, audit_again, tmp_path):
    audit = Audit.load(folder)
    scores = audit.score(audited.images[:20])
    audit.table("changes")  # a file that passed its check once is still watched
    audit_again()
    uses = [
        lambda: audit.table("changes"),
        audit._repr_html_,
        lambda: audit.export(tmp_path / "guarded.onnx", max_error=0.1),
        lambda: Audit.run(audited.model.path, audited.home / "test", against=audit),
    ]
    for use in uses:
        with pytest.raises(ValueError, match=REPLACED):
            use()
    assert audit.score(audited.images[:20]).equals(scores)


def test_a_file_that_is_replaced_between_its_check_and_its_reading_is_refused(
    folder, audit_again, monkeypatch
):
    read_json = files.read_json

    def replace_then_read(path):
        if path.name == "audit.json":
            audit_again()
        return read_json(path)

    monkeypatch.setattr(files, "read_json", replace_then_read)
    with pytest.raises(ValueError, match=REPLACED):
        Audit.load(folder)


def test_an_audit_that_dies_drawing_its_page_leaves_no_older_page(audited, second, folder, monkeypatch):
    def die(run):
        raise KeyboardInterrupt

    monkeypatch.setattr("neuroprofile.audit.page.write_page", die)
    with pytest.raises(KeyboardInterrupt):
        audited.run(folder, model=second.model.path, test=audited.home / "test", **SMALL)
    assert not (folder / "report.html").exists()
    audit = Audit.load(folder)
    assert np.isclose(audit.figures["accuracy"], Audit.load(second.folder).figures["accuracy"])
    shown = audit._repr_html_()
    assert escape(second.model.path.name) in shown and audited.model.path.name not in shown
