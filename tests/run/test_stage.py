import gc
import hashlib
import shutil

import numpy as np
import pandas as pd
import pytest

from neuroprofile.checks import BadInput
from neuroprofile.run.folder import Run
from neuroprofile.run.manifest import Manifest, locked
from neuroprofile.run.stage import Stage
from neuroprofile.run.stages import TRUST_VARIABLE

FIRST_THREE = ["01_train", "02_extract", "03_density"]


def contents(folder):
    files = [path for path in folder.glob("[!.]*/*") if path.is_file()] + list(folder.glob("*.json"))
    return {path: path.read_bytes() for path in files}


def test_outputs_reach_the_run_only_when_the_stage_finishes(folder, by_hand):
    stage = by_hand("01_train", cells=(1, 2))
    stage.save("history", pd.DataFrame({"epoch": [1, 2]}))
    stage.save_images("data/train_images", np.arange(3).reshape(3, 1, 1, 1))
    assert contents(folder) == {}
    stage.finish()
    assert (folder / "tables/history.csv").read_text() == "epoch\n1\n2\n"
    assert Run(folder).array("data/train_images").ravel().tolist() == [0, 1, 2]
    recorded = Manifest(folder).records["01_train"]["files"]["tables/history.csv"]
    assert recorded == hashlib.sha256(b"epoch\n1\n2\n").hexdigest()


def test_a_stage_that_stops_halfway_leaves_the_run_as_it_was(folder, by_hand):
    by_hand("01_train")
    before = contents(folder)
    by_hand("01_train", cells=(1, 2), epochs=9)
    assert contents(folder) == before != {}


def test_the_last_cell_without_those_that_save_loses_nothing(folder, by_hand):
    by_hand("01_train")
    before = contents(folder)
    with pytest.raises(BadInput, match="has not saved 01_train"):
        by_hand("01_train", cells=(1, 4), epochs=9)
    assert contents(folder) == before


def test_the_last_cell_can_be_run_twice(folder, by_hand):
    by_hand("01_train", cells=(1, 2, 4, 4))
    assert "epochs=3" in Run(folder).table("01_train").used[0]


def test_a_second_kernel_on_the_same_notebook_leaves_the_first_its_work(folder, by_hand):
    first = by_hand("01_train", cells=(1, 2), epochs=9)
    by_hand("01_train", cells=[1])
    gc.collect()
    first.finish()
    assert "epochs=9" in Run(folder).table("01_train").used[0]


def test_an_abandoned_stage_leaves_no_files(folder, by_hand):
    by_hand("01_train", cells=(1, 2))
    gc.collect()
    assert list((folder / ".work").iterdir()) == []


def test_results_that_went_missing_do_not_replace_the_runs(folder, by_hand):
    finished = by_hand("01_train")
    by_hand("01_train", epochs=8)
    waiting = by_hand("01_train", cells=(1, 2), epochs=9)
    shutil.rmtree(folder / ".work")
    before = contents(folder)
    for stage in (finished, waiting):
        with pytest.raises(BadInput, match=r"01_train\.csv was removed or replaced"):
            stage.finish()
    assert contents(folder) == before


def test_an_output_that_is_no_longer_written_is_removed(folder, by_hand, stand_in):
    stand_in(
        "01_train", 'run.save("history", pd.DataFrame({"epoch": [1]}) if run.settings.epochs > 1 else None)'
    )
    by_hand("01_train")
    assert (folder / "tables/history.csv").exists()
    by_hand("01_train", epochs=1)
    assert not (folder / "tables/history.csv").exists()


def test_a_stage_cannot_read_what_it_or_a_later_one_wrote(by_hand):
    for name in FIRST_THREE:
        by_hand(name)
    for name in FIRST_THREE[1:]:
        with pytest.raises(BadInput, match="reads only what earlier ones wrote"):
            by_hand("02_extract", cells=[1]).table(name)


def test_other_results_make_the_later_stages_stale_and_the_same_do_not(folder, by_hand):
    for name in (*FIRST_THREE, "01_train"):
        by_hand(name)
    assert Manifest(folder).first_missing("03_density") is None
    by_hand("01_train", epochs=9)
    assert [Manifest(folder).stands(name) for name in FIRST_THREE] == [True, False, False]


def test_the_notebook_to_run_first_is_named(by_hand):
    for missing in ("01_train", "02_extract"):
        with pytest.raises(BadInput, match=rf"Run {missing}\.ipynb first"):
            by_hand("03_density")
        by_hand(missing)


def test_a_parameter_wins_over_the_preset_and_that_over_the_folder(by_hand):
    def epochs(**parameters):
        return by_hand("01_train", cells=[1], **parameters).settings.epochs

    by_hand("01_train", epochs=99)
    assert epochs(epochs=None) == 99
    assert epochs(preset="paper") != 99
    assert epochs(preset="paper", epochs=5) == 5


@pytest.mark.parametrize("name", ["epoch", "c"], ids=["misspelt", "of another stage"])
def test_an_unknown_parameter_is_refused(by_hand, name):
    with pytest.raises(BadInput, match=f"no setting named '{name}'"):
        by_hand("01_train", In=["", f"# Parameters\nepochs = 2\n{name} = 3\n"], **{name: 3})


def test_the_first_cell_may_have_variables_of_its_own(by_hand):
    assert by_hand("01_train", In=["", "few = 2\nepochs = few"], few=2, epochs=2).settings.epochs == 2


def test_a_notebook_cannot_start_in_a_busy_folder(folder):
    with locked(folder), pytest.raises(BadInput, match="is busy"):
        Stage("01_train", {"run_dir": folder})


def test_trust_comes_only_from_the_notebooks_own_parameter(by_hand, monkeypatch):
    by_hand("01_train", trust_model=True)
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    assert not by_hand("02_extract").trust
    assert not by_hand("02_extract", trust_model="no").trust
    assert by_hand("02_extract", trust_model=True).trust
