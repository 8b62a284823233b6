"""`neuroprofile run` over stand-ins for the notebooks, which only write their settings to a table."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest
from jupyter_client.kernelspec import KernelSpecManager

from neuroprofile.cli import main
from neuroprofile.storage import bundled
from neuroprofile.storage.manifest import RUN, locked
from neuroprofile.study.manifest import RunManifest

TRAIN, EXTRACT, DENSITY = FIRST_THREE = ["01_train", "02_extract", "03_density"]
pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.fixture
def executed(folder, without_kernels):
    """Run the first three stages and list those that were not skipped."""

    def run(*arguments):
        with without_kernels() as names:
            assert main(["run", "--out", str(folder), "--stages", "01-03", *arguments]) == 0
        return names

    return run


@pytest.fixture
def outcome(folder, capsys):
    """The exit status and the messages of a run of the first stage, in a real kernel if it gets that far."""

    def run(*arguments):
        capsys.readouterr()
        status = main(["run", "--out", str(folder), "--stages", "01", *arguments])
        return status, capsys.readouterr().err

    return run


def test_a_rerun_skips_everything_even_after_the_folder_moves(executed, folder, outcome):
    assert executed() == FIRST_THREE
    assert executed() == []
    status, said = outcome("--out", str(folder.rename(folder.with_name("moved"))))
    assert status == 0
    assert "01_train: up to date" in said


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("c=0.5", [DENSITY]),
        ("layer=conv1", [EXTRACT, DENSITY]),
        ("epochs=2", FIRST_THREE),
        ("alpha=0.01", []),
    ],
)
def test_a_setting_reruns_only_the_stages_that_it_reaches(executed, setting, expected):
    executed()
    assert executed("--set", setting) == expected


def test_an_edited_library_reruns_and_an_edited_template_does_not(executed, tmp_path, monkeypatch):
    package = shutil.copytree(
        bundled.PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(bundled, "PACKAGE", package)
    executed()
    (package / "study/templates/report.html.j2").write_text("edited")
    assert executed() == []
    (package / "arrays.py").write_text("edited")
    assert executed() == FIRST_THREE


def test_an_edited_notebook_with_the_same_result_reruns_alone(executed, stand_in):
    executed()
    stand_in(EXTRACT, "edited = True")
    assert executed() == [EXTRACT]


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("altered")])
def test_a_deleted_or_altered_output_is_written_again(executed, folder, damage):
    executed()
    table = folder / "tables" / f"{EXTRACT}.csv"
    original = table.read_text()
    damage(table)
    assert executed() == [EXTRACT]
    assert table.read_text() == original


@pytest.mark.release
def test_an_altered_input_is_refused_and_leaves_no_result_that_rests_on_it(executed, outcome, folder):
    executed()
    (folder / f"tables/{EXTRACT}.csv").write_text("used\naltered\n")
    status, said = outcome("--stages", "03", "--set", "c=0.5")
    assert status == 2 and f"{EXTRACT}.csv is not the file that {EXTRACT} wrote" in said
    assert executed("--set", "c=0.5") == [EXTRACT, DENSITY]
    assert "altered" not in (folder / f"tables/{DENSITY}.csv").read_text()


def test_a_stage_run_by_hand_is_repeated_and_with_other_results_so_is_the_next(executed, by_hand):
    executed()
    by_hand(EXTRACT)
    assert executed() == [EXTRACT]
    by_hand(EXTRACT, layer="conv1")
    by_hand(DENSITY)
    assert executed() == [EXTRACT, DENSITY]


def test_new_labels_beside_the_users_images_rerun(executed, tmp_path):
    for name in ("x_train", "y_train", "x_test", "y_test"):
        np.save(tmp_path / f"{name}.npy", np.zeros(3))
    flags = ["--train", str(tmp_path / "x_train.npy"), "--test", str(tmp_path / "x_test.npy")]
    executed(*flags)
    assert executed(*flags) == []
    for name in ("y_train", "y_test"):
        np.save(tmp_path / f"{name}.npy", np.ones(3))
        assert TRAIN in executed(*flags)


def test_new_content_in_the_users_file_reruns_and_a_new_name_does_not(executed, tmp_path):
    model = tmp_path / "mine.keras"
    model.write_text("one")
    executed("--model", str(model))
    model.write_text("two")
    assert TRAIN in executed("--model", str(model))
    assert executed("--model", str(model.rename(tmp_path / "renamed.keras"))) == []


def test_forgetting_a_flag_does_not_replace_the_users_study(executed, outcome, tmp_path):
    (tmp_path / "mine.keras").write_text("weights")
    executed("--model", str(tmp_path / "mine.keras"))
    status, said = outcome()
    assert status == 2
    assert "made with --model" in said


def test_later_stages_alone_need_the_settings_of_the_earlier_ones(executed, outcome):
    executed()
    status, said = outcome("--stages", "03", "--set", "epochs=2")
    assert status == 2
    assert "01_train was run with other values of epochs" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "epoch=3"], "no setting named 'epoch'"),
        (["--set", "epochs"], "NAME=VALUE"),
        (["--model", "nowhere.keras"], "nowhere.keras does not exist"),
        (["--stages", "03"], "03_density needs 01_train"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(outcome, folder, arguments, message):
    status, said = outcome(*arguments)
    assert (status, said.count("\n")) == (2, 1)
    assert message in said
    assert not (folder / "manifest.json").exists()


def test_a_busy_folder_exits_with_2(outcome, folder):
    with locked(folder):
        status, said = outcome()
    assert status == 2
    assert "is busy" in said


def test_a_folder_of_other_files_is_left_alone(outcome, folder):
    (folder / "data").mkdir(parents=True)
    status, said = outcome()
    assert status == 2
    assert "is not the folder of an earlier run" in said
    assert list(folder.iterdir()) == [folder / "data"]


def test_a_run_from_a_newer_version_is_refused(outcome, folder):
    folder.mkdir()
    (folder / "manifest.json").write_text(
        json.dumps({"format": RUN.format, "format_version": RUN.version + 1})
    )
    status, said = outcome()
    assert status == 2
    assert "Upgrade neuroprofile" in said


def test_a_failed_stage_exits_with_3_and_names_its_notebook_and_cell(outcome, stand_in, folder):
    stand_in(TRAIN, "1 / 0")
    status, said = outcome()
    assert status == 3
    cells = nbformat.read(folder / "notebooks/01_train.failed.ipynb", as_version=4).cells
    (number,) = [cell.execution_count for cell in cells if cell.source == "1 / 0"]
    assert f"01_train.ipynb failed in cell [{number}]: ZeroDivisionError" in said
    assert not (folder / "tables").exists()


@pytest.mark.release
def test_bad_input_found_by_a_notebook_exits_with_2(outcome, stand_in):
    stand_in(TRAIN, "from neuroprofile.checks import BadInput\nraise BadInput('No labels.')")
    status, said = outcome()
    assert (status, said.splitlines()[-1]) == (2, "neuroprofile: No labels.")


@pytest.mark.release
def test_exiting_with_0_halfway_is_no_success(executed, outcome, stand_in):
    executed()  # an earlier record must not pass for this run's
    stand_in(TRAIN, "import sys\nsys.exit(0)")
    status, said = outcome()
    assert status == 3
    assert "01_train.ipynb stopped before its last cell" in said


@pytest.mark.release
def test_our_own_kernel_runs_in_a_folder_with_an_odd_name_and_finds_relative_data(
    outcome, stand_in, tmp_path, monkeypatch
):
    kernel, odd = tmp_path / "jupyter/kernels/python3", tmp_path / "my {run} {0}"
    kernel.mkdir(parents=True)
    broken = {"argv": [sys.executable, "-c", "pass"], "display_name": "the user's", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(broken))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    assert KernelSpecManager().get_kernel_spec("python3").display_name == "the user's"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEUROPROFILE_DATA", "jupyter")
    stand_in(
        TRAIN,
        f"from neuroprofile.study.builtin import *\nassert named_folder().samefile('{tmp_path}/jupyter')",
    )
    status, said = outcome("--out", str(odd))
    assert status == 0, said
    assert RunManifest(odd).stands(TRAIN) and (odd / "notebooks/01_train.ipynb").exists()


@pytest.fixture
def waiting(executed, stand_in, folder, tmp_path):
    """A run in another process, stuck in its second stage, and the process id of that stage's kernel."""
    executed("--stages", "01")
    os.mkfifo(pipe := tmp_path / "pipe")
    stand_in(
        EXTRACT, f"import os, time\npathlib.Path('{pipe}').write_text(str(os.getpid()))\ntime.sleep(600)"
    )
    script = (
        "import pathlib, signal, sys\nfrom neuroprofile import cli\nfrom neuroprofile.storage import bundled\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "bundled.ROOT = pathlib.Path(sys.argv[1])\nsys.exit(cli.main(sys.argv[2:]))"
    )
    command = [sys.executable, "-c", script, tmp_path, "run", "--out", folder, "--stages", "01-03"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        yield process, int(pipe.read_text())
        process.kill()


def test_a_killed_run_resumes(waiting, executed, stand_in):
    process, _ = waiting
    process.kill()
    process.stderr.read()  # the pipe closes once the kernels have noticed, and ended too
    process.wait()
    stand_in(EXTRACT)
    assert executed() == [EXTRACT, DENSITY]


@pytest.mark.parametrize(
    ("target", "number", "status", "message"),
    [
        ("run", signal.SIGINT, 130, "interrupted"),
        ("run", signal.SIGTERM, 130, "interrupted"),
        ("kernel", signal.SIGKILL, 3, "02_extract.ipynb lost its kernel"),
    ],
)
@pytest.mark.release
def test_a_stopped_run_says_so_and_leaves_no_kernel(waiting, target, number, status, message):
    process, kernel = waiting
    kernels = psutil.Process(process.pid).children()
    os.kill(process.pid if target == "run" else kernel, number)
    said = process.stderr.read()
    assert (process.wait(), message in said, "Traceback" in said) == (status, True, False), said
    assert kernels and not any(each.is_running() for each in kernels)


def test_a_kill_at_any_write_loses_one_stage_at_most(executed, folder, monkeypatch):
    class Killed(BaseException):
        pass

    replace = Path.replace
    for fatal in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        moves, started = itertools.count(), set()

        def dying(path, target, moves=moves, fatal=fatal, started=started):
            started.update(name for name in FIRST_THREE if name in str(target))
            if next(moves) >= fatal:
                raise Killed
            return replace(path, target)

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Path, "replace", dying)
            executed()
            break
        assert len(started.intersection(executed())) <= 1
        assert executed() == []
    assert fatal > 10


def test_a_closed_pipe_is_no_success(folder, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        patch.setattr(sys, "stderr", closed)
        assert main(["run", "--out", str(folder), "--stages", "01"]) == 141


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_of_class_names_as_notepad_saves_it(executed, folder, tmp_path, encoding):
    (tmp_path / "classes.txt").write_bytes("one, 1\r\ncafé \r\n\r\n".encode(encoding))
    executed("--classes", str(tmp_path / "classes.txt"))
    assert RunManifest(folder).settings["classes"] == ["one, 1", "café"]
