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
    upright = names["result"].loc["upright"]
    assert upright.watch_error_rate <= 0.05 < upright.error_rate
    assert upright.watch_coverage > 0.5
    assert not upright.alarm
    rotated = names["result"].loc["rotated"]
    assert rotated.fixed_error_rate > 0.5
    assert rotated.watch_coverage < 0.02
    assert rotated.alarm
    assert names["log_watch"].history.alarm.tolist() == ["", rotated.alarm]


@pytest.mark.parametrize(
    ("name", "finding"), [("tutorial", "Risks have risen"), ("drift", "The alarm began at image")]
)
def test_a_notebook_is_stored_with_its_results(name, finding):
    cells = [cell for cell in read_json(notebook_path(name))["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert finding in str(cells[-1]["outputs"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:FigureCanvasAgg is non-interactive")
def test_the_stream_of_the_notebook_on_drift_goes_bad_and_recovers():
    names = {}
    exec("\n".join(code_cells("drift")), names)
    error_rates = names["result"].loc["rotated"].error_rate
    assert error_rates["watch"] <= 0.07 < error_rates["fixed threshold"]
    history = names["history"]
    assert [bool(history.alarm.iloc[k]) for k in (19, 59, -1)] == [False, True, False]
    assert history.accepted.iloc[-1] > 0.7 and tuple(history[["low", "high"]].iloc[59]) == (0, 1)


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
