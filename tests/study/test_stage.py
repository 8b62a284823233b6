import hashlib

import numpy as np
import pandas as pd
import pytest

from neuroprofile.study.manifest import Manifest, locked
from neuroprofile.study.run import Run
from neuroprofile.study.stage import TRUST_VARIABLE, BadInput, Stage


def test_outputs_reach_the_run_only_when_the_stage_finishes(folder):
    stage = Stage("01_train", {"run_dir": folder})
    stage.save_table("history", pd.DataFrame({"epoch": [1, 2]}))
    stage.save_array("data/train_rows", np.arange(3))
    stage.finding("accuracy", "It learns.")
    assert [path for path in folder.iterdir() if not path.name.startswith(".")] == []
    stage.finish()
    run = Run(folder)
    assert (folder / "tables/history.csv").read_text() == "epoch\n1\n2\n"
    assert run.array("data/train_rows").tolist() == [0, 1, 2]
    assert run.notes("01_train")["findings"] == {"accuracy": "It learns."}
    recorded = run.manifest.records["01_train"]["files"]["tables/history.csv"]
    assert recorded == hashlib.sha256(b"epoch\n1\n2\n").hexdigest()


def test_a_stage_that_stops_halfway_leaves_the_run_as_it_was(folder, by_hand):
    by_hand("01_train")
    before = [(folder / name).read_text() for name in ("manifest.json", "tables/history.csv")]
    Stage("01_train", {"run_dir": folder, "epochs": 9}).save_table("history", pd.DataFrame({"epoch": [9]}))
    assert [(folder / name).read_text() for name in ("manifest.json", "tables/history.csv")] == before


def test_an_output_that_is_no_longer_written_is_removed(folder, by_hand):
    by_hand("01_train")
    assert (folder / "tables/history.csv").exists()
    Stage("01_train", {"run_dir": folder}).finish()
    assert not (folder / "tables/history.csv").exists()


def test_an_undeclared_output_is_refused(folder):
    with pytest.raises(ValueError, match=r"does not declare profiles\.npz"):
        Stage("01_train", {"run_dir": folder}).path("profiles.npz")


def test_running_by_hand_makes_later_stages_stale(folder, by_hand):
    for name in ("01_train", "02_extract", "03_density", "02_extract"):
        by_hand(name)
    manifest = Manifest(folder)
    assert [name for name in manifest.records if manifest.stands(name)] == ["01_train", "02_extract"]


def test_the_notebook_to_run_first_is_named(folder, by_hand):
    for missing in ("01_train", "02_extract"):
        with pytest.raises(BadInput, match=rf"Run {missing}\.ipynb first"):
            Stage("03_density", {"run_dir": folder})
        by_hand(missing)


def test_a_parameter_wins_over_the_preset_and_that_over_the_folder(folder, by_hand):
    def epochs(**parameters):
        return Stage("01_train", {"run_dir": folder, **parameters}).settings["epochs"]

    by_hand("01_train", epochs=99)
    assert epochs(epochs=None) == 99
    assert epochs(preset="paper") != 99
    assert epochs(preset="paper", epochs=5) == 5


@pytest.mark.parametrize("name", ["epoch", "c"], ids=["misspelt", "of another stage"])
def test_an_unknown_injected_parameter_is_refused(folder, name):
    injected = f'# Parameters\nrun_dir = "{folder}"\n{name} = 3\n'
    with pytest.raises(BadInput, match=f"no setting named '{name}'"):
        Stage("01_train", {"run_dir": folder, "In": ["", injected]})


def test_a_notebook_cannot_start_in_a_busy_folder(folder):
    with locked(folder), pytest.raises(BadInput, match="is busy"):
        Stage("01_train", {"run_dir": folder})


def test_trust_comes_only_from_the_notebooks_own_parameter(folder, by_hand, monkeypatch):
    by_hand("01_train", trust_model=True)
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    assert not Stage("02_extract", {"run_dir": folder}).run.trust
    assert not Stage("02_extract", {"run_dir": folder, "trust_model": "no"}).run.trust
    assert Stage("02_extract", {"run_dir": folder, "trust_model": True}).run.trust
