"""The notebooks under papermill and nbval, without `neuroprofile run`."""

import os
import subprocess
import sys

import nbformat
import pytest

from neuroprofile import ProfileModel
from neuroprofile.display import PROGRESS_FILE
from neuroprofile.runs.manifest import Manifest
from neuroprofile.runs.stages import STAGES, code_cells, notebook_path


def run_module(*arguments, cwd):
    # A batch run keeps progress bars out of its notebooks, so they must stay out of what is compared with them.
    environment = os.environ | {PROGRESS_FILE: os.devnull, "JUPYTER_PREFER_ENV_PATH": "1"}
    return subprocess.run(
        [sys.executable, "-m", *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )


def tables(run):
    return {path.name: path.read_bytes() for path in (run / "tables").iterdir()}


def test_plain_papermill_runs_a_notebook_from_another_directory(run_copy, tmp_path):
    parameters = ["-p", "run_dir", run_copy.name, "-p", "c", "0.5"]
    done = run_module("papermill", notebook_path("03_density"), "out.ipynb", *parameters, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert ProfileModel.load(run_copy / "profiles.npz").c == 0.5
    assert Manifest(run_copy).first_missing(*STAGES) == "04_derive_data"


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


def test_nbval_repeats_every_notebook_with_the_same_results(quick_run, run_copy):
    # End to end in one kernel, as in a batch run: a kernel's imports take as long as a quick stage.
    whole, *later = (nbformat.read(run_copy / f"notebooks/{name}.ipynb", as_version=4) for name in STAGES)
    for notebook in later:
        whole.cells += [nbformat.v4.new_code_cell("%reset -f"), *notebook.cells]
    for number, cell in enumerate(whole.cells):
        cell.id = str(number)
    nbformat.write(whole, run_copy / "notebooks/all.ipynb")
    done = run_module(
        "pytest", "--nbval-lax", "--nbval-current-env", "--exitfirst", "notebooks/all.ipynb", cwd=run_copy
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [name for name, record in Manifest(run_copy).records.items() if not record["batch"]] == list(
        STAGES
    )
    first, again = tables(quick_run), tables(run_copy)
    assert [name for name in first if first[name] != again.get(name)] == []
