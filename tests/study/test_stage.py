import gc
import hashlib
import shutil

import numpy as np
import pandas as pd
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from neuroprofile.checks import BadInput
from neuroprofile.storage.bundled import code_cells
from neuroprofile.storage.manifest import locked
from neuroprofile.study.folder import Run
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.settings import PRESETS
from neuroprofile.study.stages import TRUST_VARIABLE, needs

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
    recorded = RunManifest(folder).records["01_train"]["files"]["tables/history.csv"]
    assert recorded == hashlib.sha256(b"epoch\n1\n2\n").hexdigest()


def test_a_stage_that_stops_halfway_leaves_the_run_as_it_was(folder, by_hand):
    by_hand("01_train")
    before = contents(folder)
    by_hand("01_train", cells=(1, 2), epochs=9)
    assert contents(folder) == before != {}


@pytest.mark.parametrize(
    ("repeated", "stays"), [("01_train", False), ("06_figures", False), ("07_transformations", True)]
)
def test_a_report_never_outlives_results_that_it_shows(folder, by_hand, monkeypatch, repeated, stays):
    monkeypatch.setattr("neuroprofile.study.stage.write_report", lambda run: None)  # as if killed before it
    for name in [*needs("06_figures"), "06_figures"]:
        by_hand(name)
    (folder / "report.html").write_text("the first report")
    by_hand(repeated)
    assert (folder / "report.html").exists() == stays


def test_the_last_cell_without_those_that_save_loses_nothing(folder, by_hand):
    by_hand("01_train")
    before = contents(folder)
    with pytest.raises(BadInput, match="has not saved 01_train"):
        by_hand("01_train", cells=(1, 4), epochs=9)
    assert contents(folder) == before


@pytest.mark.parametrize("edit", [{"epochs": -1}, {"run_dir": __file__}], ids=["setting", "folder"])
def test_cells_that_run_after_a_refused_edit_save_nothing(folder, stand_in, edit):
    _parameters, opening, *others = code_cells("01_train")
    namespace = {"run_dir": folder}
    exec("\n".join([opening, *others]), namespace)
    before = contents(folder)

    namespace |= edit
    with pytest.raises(BadInput):
        exec(opening, namespace)
    with pytest.raises(BadInput, match=f"Nothing was saved.* earlier value of {next(iter(edit))}"):
        exec("\n".join(others), namespace)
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
    assert list((folder / ".work").glob("*/*")) == []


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


def test_other_results_make_the_later_stages_stale_and_the_same_do_not(folder, by_hand):
    for name in (*FIRST_THREE, "01_train"):
        by_hand(name)
    assert RunManifest(folder).first_missing("03_density") is None
    by_hand("01_train", epochs=9)
    assert [RunManifest(folder).stands(name) for name in FIRST_THREE] == [True, False, False]


def test_the_notebook_to_run_first_is_named(by_hand):
    for missing in ("01_train", "02_extract"):
        with pytest.raises(BadInput, match=rf"Run {missing}\.ipynb first"):
            by_hand("03_density")
        by_hand(missing)


def test_a_parameter_wins_over_the_preset_and_that_over_the_last_command(folder, by_hand):
    def epochs(**parameters):
        return by_hand("01_train", cells=[1], **parameters).settings.epochs

    manifest = RunManifest(folder)
    manifest.settings["epochs"] = 99
    manifest.save()
    assert epochs(epochs=None) == 99
    assert epochs(preset="paper") == 14
    assert epochs(preset="paper", epochs=5) == 5


@pytest.mark.parametrize(
    ("stage", "edit"),
    [
        ("03_density", {"c": 0.25}),
        ("01_train", {"epochs": 7, "input_scale": 0.5, "seed": 4}),
        ("01_train", {"preset": "paper"}),
        ("04_derive_data", {"seed": 4}),
    ],
)
@pytest.mark.parametrize("back_to", ["the cell", None])
def test_undoing_an_edit_undoes_its_effect(folder, by_hand, stage, edit, back_to):
    for name in (*needs(stage), stage):
        by_hand(name)
    before, cell = RunManifest(folder), {}
    exec(code_cells(stage)[0], {}, cell)
    del cell["run_dir"]
    for _ in range(2):
        by_hand(stage, **cell | edit)
    edited = RunManifest(folder).records[stage]
    assert edit.items() <= (edited["settings"] | {"preset": edited["preset"]}).items()
    by_hand(stage, **cell | ({} if back_to else dict.fromkeys(edit)))
    after = RunManifest(folder)
    for part in ("preset", "settings", "files"):
        assert after.records[stage][part] == before.records[stage][part]


def test_an_edit_reaches_the_later_notebooks_that_share_the_setting(by_hand):
    by_hand("01_train", seed=4)
    for name in ("02_extract", "03_density"):
        by_hand(name)
    assert by_hand("04_derive_data", seed=None).settings.seed == 4


def test_an_undone_size_follows_a_preset_that_was_undone_first(by_hand):
    def run(preset, noise_size):
        by_hand("01_train", preset=preset)
        for name in ("02_extract", "03_density"):
            by_hand(name)
        return by_hand("04_derive_data", noise_size=noise_size).settings.noise_size

    assert run("paper", 500) == 500
    assert run(None, None) == PRESETS["quick"]["noise_size"]


def test_bad_input_shows_its_message_alone_and_is_scrolled_to(folder):
    shell = InteractiveShell.instance()
    try:
        shell.user_ns["run_dir"] = folder
        with capture_output() as shown:
            result = shell.run_cell(
                "from neuroprofile.study.stage import Stage\nStage('03_density', globals())"
            )
    finally:
        InteractiveShell.clear_instance()
    assert isinstance(result.error_in_exec, BadInput)
    (line,) = shown.stdout.strip().splitlines()
    assert line.startswith("Run 01_train.ipynb first, then 02_extract.ipynb:")
    assert "scrollIntoView" in shown.outputs[-1].data["application/javascript"]


@pytest.mark.parametrize("name", ["epoch", "c"], ids=["misspelt", "of another stage"])
def test_an_unknown_parameter_is_refused(by_hand, name):
    with pytest.raises(BadInput, match=f"no setting named '{name}'"):
        by_hand("01_train", In=["", f"# Parameters\nepochs = 2\n{name} = 3\n"], **{name: 3})


def test_the_first_cell_may_have_variables_of_its_own(by_hand):
    assert by_hand("01_train", In=["", "few = 2\nepochs = few"], few=2, epochs=2).settings.epochs == 2


def test_a_notebook_cannot_finish_in_a_busy_folder(folder, by_hand):
    stage = by_hand("01_train", cells=(1, 2))
    with locked(folder), pytest.raises(BadInput, match="is busy"):
        stage.finish()


def test_trust_comes_only_from_the_notebooks_own_parameter(by_hand, monkeypatch):
    by_hand("01_train", trust_model=True)
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    assert not by_hand("02_extract").trust
    assert not by_hand("02_extract", trust_model="no").trust
    assert by_hand("02_extract", trust_model=True).trust
