import shutil

import nbformat
import pandas as pd
import pytest
import reference

from neuroprofile.storage import bundled as resources
from neuroprofile.storage.bundled import code_cells
from neuroprofile.study import article as study
from neuroprofile.study.folder import Run

README = "before\n<!-- findings -->\nold\n<!-- end of findings -->\nafter\n"


@pytest.fixture
def root(tmp_path):
    for folder in ("data/reference/sweep", "docs"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("data/reference/old.csv", "data/reference/sweep/cells.csv", "README.md"):
        (tmp_path / name).write_text(README)
    shutil.copytree(resources.ROOT / "data/reference/real", tmp_path / "data/reference/real")
    return tmp_path


def test_only_the_standard_study_is_published(quick_run, root):
    with pytest.raises(ValueError, match="not the standard study"):
        reference.publish(Run(quick_run), root)
    assert (root / "data/reference/old.csv").exists()


@pytest.mark.release
def test_publishing_replaces_the_old_results_and_keeps_the_sweep(quick_run, root, monkeypatch):
    run = Run(quick_run)
    monkeypatch.setattr(reference, "preset_settings", lambda _: run.manifest.settings)
    monkeypatch.setattr(study, "preset_settings", lambda _: run.manifest.settings)
    reference.publish(run, root)
    published = {path.name for path in (root / "data/reference").rglob("*.csv")}
    assert published >= {"claims.csv", "cells.csv"} and not published & {"old.csv", "distances.csv"}
    readme = (root / "README.md").read_text(encoding="utf-8")
    assert readme.startswith("before\n") and readme.endswith("after\n") and "\nold\n" not in readme
    findings = readme.splitlines()[2:-2]
    assert len(findings) == 8 and all(line.startswith("- **") and line.endswith(".") for line in findings)
    share = pd.read_csv(quick_run / "tables/passing.csv").set_index("set").share.rotation
    assert f"{share:.0%}" in findings[0] and "ResNet-20" in findings[-1]
    page = (root / "docs/report.html").read_text(encoding="utf-8")
    assert 'id="table-agreement"' in page
    margins = pd.read_csv(quick_run / "tables/variability_monitor.csv")
    own = margins[(margins.group == "cnn-1024 on fashion-mnist") & (margins.against == "the best baseline")]
    assert f"with the best baseline for {len(own)} other training seeds" in page

    stored = nbformat.read(root / "notebooks/03_density.ipynb", as_version=4)
    nbformat.validate(stored)
    assert any(
        "image/png" in each.get("data", {}) for cell in stored.cells for each in cell.get("outputs", [])
    )
    before = code_cells("03_density")
    monkeypatch.setattr(resources, "ROOT", root)
    assert code_cells("03_density") == before
