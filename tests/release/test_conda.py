import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

CHECKOUT = Path(__file__).parents[2]


def test_the_quick_preset_runs_in_the_conda_environment(call, finished_stages, tmp_path):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        pytest.skip("None of micromamba, mamba and conda is on PATH.")
    prefix = tmp_path / "environment"
    call(conda, "env", "create", "--yes", "--prefix", prefix, "--file", CHECKOUT / "environment.yml")
    inside = [conda, "run", "--prefix", prefix]
    call(*inside, prefix / "bin/python", "-m", "pip", "install", "--no-deps", "--editable", CHECKOUT)
    call(*inside, prefix / "bin/neuroprofile", "run", "--preset", "quick", cwd=tmp_path)
    version = finished_stages(tmp_path / "runs/quick")["01_train"]["packages"]["keras"]
    assert list(prefix.glob(f"conda-meta/keras-{version}-*.json")), "the run used another Keras than conda's"
