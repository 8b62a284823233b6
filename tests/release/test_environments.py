"""Every notebook, in the environment that `make lab` alone builds and in that of environment.yml."""

import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

pytestmark = pytest.mark.release

# The others are the stages of the study, which the quick run executes.
FOR_USERS = ["audit", "drift", "explore", "tutorial"]
NEEDS_PYTORCH = "beyond_images"


class Environment(NamedTuple):
    name: str
    folder: object
    launcher: list

    def program(self, name):
        return [*self.launcher, self.folder / "bin" / name]


@pytest.fixture(scope="module", params=["make lab", "conda"])
def environment(request, call, repository, tmp_path_factory):
    if request.param == "make lab":
        call("make", "env", f"PYTHON={sys.executable}", cwd=repository)  # all that `make lab` depends on
        return Environment(request.param, repository / ".venv", [])
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        pytest.skip("None of micromamba, mamba and conda is on PATH.")
    prefix = tmp_path_factory.mktemp("conda") / "environment"
    call(conda, "env", "create", "--yes", "--prefix", prefix, "--file", repository / "environment.yml")
    made = Environment(request.param, prefix, [conda, "run", "--prefix", prefix])
    call(*made.program("python"), "-m", "pip", "install", "--no-deps", "--editable", repository)
    return made


@pytest.fixture(scope="module")
def quick_run(environment, call, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    call(*environment.program("neuroprofile"), "run", "--preset", "quick", cwd=folder)
    return folder / "runs/quick"


def test_the_studys_notebooks_run_and_no_notebook_is_left_untested(
    environment, quick_run, finished_stages, repository
):
    records = finished_stages(quick_run)
    assert {path.stem for path in repository.glob("notebooks/*.ipynb")} == {
        *records,
        *FOR_USERS,
        NEEDS_PYTORCH,
    }
    if environment.name == "conda":
        version = records["01_train"]["packages"]["keras"]
        assert list(environment.folder.glob(f"conda-meta/keras-{version}-*.json")), (
            "this is not conda's Keras"
        )


@pytest.mark.parametrize("name", FOR_USERS)
def test_a_notebook_for_users_runs(name, environment, quick_run, call, repository, tmp_path):
    test = tmp_path / "test.npz"
    np.savez(
        test, x=np.load(quick_run / "data/test_images.npy"), y=np.load(quick_run / "data/test_labels.npy")
    )
    parameters = {
        "audit": {
            "model": quick_run / "model.keras",
            "test": test,
            "input_scale": "1/255",
            "search_size": 20,
        },
        "explore": {"run_dir": quick_run},
    }
    flags = [word for pair in parameters.get(name, {}).items() for word in ("-p", *map(str, pair))]
    notebook = repository / "notebooks" / f"{name}.ipynb"
    call(*environment.program("papermill"), notebook, "out.ipynb", *flags, cwd=tmp_path)
    shown = {"drift": "image/png", "explore": "widget-view"}.get(name, "srcdoc")
    assert shown in (tmp_path / "out.ipynb").read_text(encoding="utf-8")


def test_the_notebook_that_needs_pytorch_says_how_to_install_it(environment, repository, tmp_path):
    command = [
        *environment.program("papermill"),
        repository / f"notebooks/{NEEDS_PYTORCH}.ipynb",
        "out.ipynb",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert "%pip install torch transformers" in done.stderr
