import pytest

from neuroprofile.report import reference
from neuroprofile.report.study import Article
from neuroprofile.run.folder import Run

README = "before\n<!-- findings -->\nold\n<!-- end of findings -->\nafter\n"


@pytest.fixture
def root(tmp_path):
    for folder in ("data/reference/sweep", "docs"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("data/reference/old.csv", "data/reference/sweep/cells.csv", "README.md"):
        (tmp_path / name).write_text(README)
    return tmp_path


def test_only_the_standard_study_is_published(quick_run, root):
    with pytest.raises(ValueError, match="not the standard study"):
        reference.publish(Run(quick_run), root)
    assert (root / "data/reference/old.csv").exists()


def test_publishing_replaces_the_old_results_and_keeps_the_sweep(quick_run, root, monkeypatch):
    run = Run(quick_run)
    monkeypatch.setattr(reference, "preset_settings", lambda _: run.manifest.settings)
    reference.publish(run, root)
    published = {path.name for path in (root / "data/reference").rglob("*.csv")}
    assert published >= {"claims.csv", "cells.csv"} and not published & {"old.csv", "distances.csv"}
    assert (root / "docs/report.html").read_bytes() == (quick_run / "report.html").read_bytes()
    readme = (root / "README.md").read_text(encoding="utf-8")
    assert readme.startswith("before\n") and readme.endswith("after\n") and "\nold\n" not in readme
    assert f"- **The question.** {Article(run).findings['answer']}\n" in readme
    assert "pass" in Article(run).findings["answer"]
