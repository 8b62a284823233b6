import re
import subprocess
import sys
from importlib import import_module

import pytest

from neuroprofile import Audit
from neuroprofile.storage.bundled import code_cells, notebook_path
from neuroprofile.storage.files import read_json


def variables_after(notebook):
    """Run a notebook's cells in this process."""
    # The library's backend sets up TensorFlow first, or the notebook's settings would reach all later tests.
    import_module("neuroprofile.models.keras")
    names = {}
    exec("\n".join(code_cells(notebook)), names)
    return names


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_tutorials_watch_and_file_do_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = variables_after("tutorial")
    upright = names["result"].loc["upright"]
    assert upright.watch_error_rate <= 0.05 < upright.error_rate
    assert upright.watch_coverage > 0.5
    assert not upright.alarm
    rotated = names["result"].loc["rotated"]
    assert rotated.fixed_error_rate > 0.5
    assert rotated.watch_coverage == 0
    assert rotated.alarm
    assert names["log_watch"].history.alarm.tolist() == ["", rotated.alarm]
    assert names["log_watch"].status().threshold == 0


@pytest.mark.parametrize(
    ("name", "finding"), [("tutorial", "Risks have risen"), ("drift", "labels reopened it")]
)
def test_a_notebook_is_stored_with_its_results(name, finding):
    cells = [cell for cell in read_json(notebook_path(name))["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert finding in str(cells[-1]["outputs"])
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    assert not re.search(r"(risen|unfamiliar)\.[^<]{0,60}\.\.\.", str(outputs)), "an alarm is cut off"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:FigureCanvasAgg is non-interactive")
def test_the_notebook_on_drift_goes_from_the_shift_to_the_refit():
    names = variables_after("drift")
    assert [bool(alarm) for alarm in names["small_case"].alarm] == [False, True, True, False]

    assert 0 < names["alarm_at"] - names["N_UPRIGHT"] <= 100
    history = names["history"]
    assert history.low[names["alarm_at"]] == 0
    assert history.labels[names["reopened_at"]] >= 30
    last = history.iloc[-1]
    assert last.alarm and last.low < names["true_accuracy"] < last.high < last.low + 0.2

    result = names["result"]
    assert result.coverage["upright", "watch"] > 0.8
    assert result.coverage["closed", "watch"] == 0
    assert result.coverage["reopened", "watch"] > 0.2
    assert result.error_rate["reopened", "watch"] <= 0.07 < result.error_rate["reopened", "fixed threshold"]

    assert names["auroc_after"] > names["auroc_before"] + 0.05
    later = names["later"]
    assert later.coverage["refitted"] > later.coverage["reopened"]
    assert later.error_rate["refitted"] <= 0.05 and later.alarm["refitted"] == "none"


@pytest.mark.release
def test_the_audits_notebooks_run_under_papermill(audited, tmp_path):
    given = {
        "model": audited.model.path,
        "test": audited.home / "test",
        "input_scale": "1/255",
        "run_dir": tmp_path / "a",
        "changes": "rotation,noise",  # which the parameters cell does not list
    }
    for name, parameters in {"drift": {}, "tutorial": {}, "audit": given}.items():
        flags = [word for pair in parameters.items() for word in ("-p", *map(str, pair))]
        command = [sys.executable, "-m", "papermill", notebook_path(name), "out.ipynb", *flags]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert ("image/png" if name == "drift" else "srcdoc") in (tmp_path / "out.ipynb").read_text(
            encoding="utf-8"
        )
    figures = Audit.load(tmp_path / "a").figures
    assert figures["accuracy"] > 0.8
    assert set(figures["changes"]) == {"rotation", "noise"}
