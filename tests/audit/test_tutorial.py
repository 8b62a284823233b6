import subprocess
import sys

import pytest

from neuroprofile import Audit
from neuroprofile.storage.bundled import code_cells, notebook_path
from neuroprofile.storage.files import read_json


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_tutorials_watch_and_file_do_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(code_cells("tutorial")), names)
    plain, turned = names["result"].to_dict("records")
    assert (
        plain["wrong by watch"] <= 0.05 < plain["wrong"]
        and plain["watch accepts"] > 0.5
        and not plain["alarm"]
    )
    assert turned["wrong by fixed"] > 0.5 and turned["watch accepts"] < 0.02 and turned["alarm"]
    assert names["from_logs"].history.alarm.tolist() == ["", turned["alarm"]]


def test_the_tutorial_is_stored_with_its_results():
    cells = [cell for cell in read_json(notebook_path("tutorial"))["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert "Risks have risen" in str(cells[-1]["outputs"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:FigureCanvasAgg is non-interactive")
def test_the_stream_of_the_notebook_on_drift_goes_bad_and_recovers():
    exec("\n".join(code_cells("drift")), names := {})
    turned, history = names["result"].loc["turned"], names["history"]
    assert turned["wrong by watch"] <= 0.07 < turned["wrong by fixed"]
    assert [bool(history.alarm.iloc[k]) for k in (19, 59, -1)] == [False, True, False]
    assert history.accepted.iloc[-1] > 0.7 and tuple(history[["low", "high"]].iloc[59]) == (0, 1)


@pytest.mark.release
def test_the_audits_notebooks_run_under_papermill(audited, tmp_path):
    given = {
        "model": audited.model.path,
        "test": audited.home / "test",
        "input_scale": "1/255",
        "run_dir": tmp_path / "a",
    }
    for name, parameters in {"drift": {}, "tutorial": {}, "audit": given}.items():
        flags = [word for pair in parameters.items() for word in ("-p", *map(str, pair))]
        command = [sys.executable, "-m", "papermill", notebook_path(name), "out.ipynb", *flags]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert ("image/png" if name == "drift" else "srcdoc") in (tmp_path / "out.ipynb").read_text(
            encoding="utf-8"
        )
    assert Audit.load(tmp_path / "a").figures["accuracy"] > 0.8
