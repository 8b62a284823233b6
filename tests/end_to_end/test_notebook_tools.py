"""The notebooks under papermill and nbval, without `neuroprofile run`."""

import copy
import os
import re
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from neuroprofile import ProfileModel
from neuroprofile.storage.bundled import code_cells, notebook_path
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.stages import BATCH_VARIABLE, STAGES


def run_module(*arguments, cwd):
    environment = os.environ | {"TQDM_DISABLE": "1", "JUPYTER_PREFER_ENV_PATH": "1"}
    return subprocess.run(
        [sys.executable, "-m", *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )


def tables(run):
    return {path.name: path.read_bytes() for path in (run / "tables").iterdir()}


@pytest.mark.release
def test_plain_papermill_runs_a_notebook_from_another_directory(run_copy, tmp_path):
    parameters = ["-p", "run_dir", run_copy.name, "-p", "c", "0.5"]
    done = run_module("papermill", notebook_path("03_density"), "out.ipynb", *parameters, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert ProfileModel.load(run_copy / "profiles.npz").c == 0.5
    assert RunManifest(run_copy).first_missing(*STAGES) == "04_derive_data"


def test_the_first_cells_and_then_the_last_lose_nothing(quick_run, run_copy):
    *cells, last = code_cells("03_density")
    namespace = {"run_dir": run_copy}
    exec("\n".join(cells[1:3]), namespace)
    with pytest.raises(ValueError, match="Run all of its cells"):
        exec(last, namespace)
    for name in ("profiles.npz", "manifest.json"):
        assert (run_copy / name).read_bytes() == (quick_run / name).read_bytes()


@pytest.mark.release
def test_plain_papermill_says_which_notebook_to_run_first(tmp_path):
    done = run_module(
        "papermill", notebook_path("03_density"), "out.ipynb", "-p", "run_dir", "empty", cwd=tmp_path
    )
    assert done.returncode != 0
    assert "Run 01_train.ipynb first" in done.stderr


def test_nbval_finds_the_committed_values_and_not_an_altered_one(quick_run, run_copy, monkeypatch):
    # End to end in one kernel, since a kernel's imports take as long as a quick stage.
    whole = nbformat.read(notebook_path("01_train"), as_version=4)
    whole.cells = []
    for name in STAGES:
        whole.cells.append(new_code_cell("%reset -f"))
        for cell in nbformat.read(notebook_path(name), as_version=4).cells:
            is_parameters = "parameters" in cell.metadata.get("tags", [])
            whole.cells += [cell, new_code_cell(f"run_dir = {str(run_copy)!r}")][: 1 + is_parameters]
    checked = [cell for cell in whole.cells if "nbval-check-output" in cell.metadata.get("tags", [])]
    assert len(checked) > 10 and all(cell.outputs for cell in checked)
    altered = copy.deepcopy(next(cell for cell in checked if cell.source.startswith("toy = ProfileModel")))
    altered.source = f"from neuroprofile import ProfileModel\n{altered.source}"
    altered.outputs[0].data["text/plain"] = altered.outputs[0].data["text/plain"].replace("0.511", "0.512")
    whole.cells.append(altered)
    for number, cell in enumerate(whole.cells):
        cell.id = str(number)
    nbformat.write(whole, run_copy / "all.ipynb")

    monkeypatch.setenv(BATCH_VARIABLE, "nbval")  # or each notebook would write the report again
    said = run_module("pytest", "--nbval-lax", "--nbval-current-env", "all.ipynb", cwd=run_copy).stdout
    assert re.search(r"\b1 failed, \d+ passed", said) and "0.512" in said, said
    assert [record["batch"] for record in RunManifest(run_copy).records.values()] == ["nbval"] * len(STAGES)
    first, again = tables(quick_run), tables(run_copy)
    assert [name for name in first if first[name] != again.get(name)] == []
