import subprocess
import sys

import pytest

from neuroprofile import Audit
from neuroprofile.runs.stages import code_cells, notebook_path


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_tutorial_ends_with_a_threshold_that_does_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(code_cells("tutorial")), names)
    plain, turned = names["result"].to_dict("records")
    assert plain["wrong if accepted"] <= 0.02 < plain["wrong"] and plain["accepted"] > 0.5
    assert turned["accepted"] < plain["accepted"]


@pytest.mark.release
def test_the_audits_notebooks_run_under_papermill(audited, tmp_path):
    given = {
        "model": audited.model.path,
        "test": audited.home / "test",
        "input_scale": "1/255",
        "run_dir": tmp_path / "a",
    }
    for name, parameters in {"tutorial": {}, "audit": given}.items():
        flags = [word for pair in parameters.items() for word in ("-p", *map(str, pair))]
        command = [sys.executable, "-m", "papermill", notebook_path(name), "out.ipynb", *flags]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert "srcdoc" in (tmp_path / "out.ipynb").read_text(encoding="utf-8")
    assert Audit.load(tmp_path / "a").figures["accuracy"] > 0.8
