import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from distributed import LocalCluster

from neuroprofile import cli
from neuroprofile.study import runner
from neuroprofile.study.settings import changed, preset_settings
from neuroprofile.study.sweep import cluster, worker
from neuroprofile.study.sweep.cell import Cell, Outcome

SETTINGS = changed(preset_settings("quick"), {"seed": 3, "train_size": None, "classes": ["a b", "-c=d"]})
CELL = Cell("one", None, "quick", ("01_train", "02_extract"), SETTINGS)


def run_script(monkeypatch, script):
    """Run a cell whose command is `script`, with `run` as its folder."""
    start = "import json, os, pathlib, sys; run = pathlib.Path(sys.argv[1]); run.mkdir()\n"
    monkeypatch.setattr(
        worker, "run_command", lambda _, folder: [sys.executable, "-c", start + script, folder]
    )
    return worker.run_cell(CELL, threads=3)


def test_the_command_asks_for_the_cell_with_the_workers_cache_and_no_trust(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(runner, "run_study", lambda *given, trust: calls.append((*given, trust)))
    monkeypatch.setenv("NEUROPROFILE_NETWORK_CACHE", str(tmp_path / "nets"))
    command = worker.run_command(CELL, tmp_path)
    cli.main(command[command.index("run") :])
    settings = SETTINGS | {"network_cache": str(tmp_path / "nets")}
    assert calls == [(tmp_path, "quick", settings, ["01_train", "02_extract"], False)]


def test_small_files_come_back_and_the_folder_goes(monkeypatch):
    outcome = run_script(
        monkeypatch,
        "(run / 'tables').mkdir()\n"
        "threads = {name: value for name, value in os.environ.items() if name.endswith('_THREADS')}\n"
        "(run / 'manifest.json').write_text(json.dumps([str(run), threads]))\n"
        "for name, size in dict(tests=10**6, history=9, distances=9, scores=10**6).items():\n"
        "    (run / 'tables' / f'{name}.csv').write_text('x' * size)",
    )
    assert outcome.error is None
    assert set(outcome.files) == {"manifest.json", "tables/tests.csv", "tables/history.csv", "log.txt"}
    folder, threads = json.loads(outcome.files["manifest.json"])
    assert not Path(folder).parent.exists()
    assert threads["OMP_NUM_THREADS"] == threads["TF_NUM_INTRAOP_THREADS"] == "3"


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("print('01_train: running'); sys.exit(f'neuroprofile: it broke\\nSee {run}/x')", "it broke"),
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("os.kill(os.getpid(), 9)", "the run was ended by signal 9, perhaps for lack of memory."),
        ("sys.exit(1)", "The run stopped without a message."),
    ],
)
def test_a_failure_comes_back_with_its_message(monkeypatch, script, reason):
    assert run_script(monkeypatch, script).error == reason


def test_a_run_and_its_kernel_and_folder_go_when_the_worker_does(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    script = (
        "import subprocess, sys, time\n"
        "kernel = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'], start_new_session=True)\n"
        "print(kernel.pid, flush=True); time.sleep(60)"
    )
    command = [sys.executable, "-P", worker._TETHER, folder, sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tether:
        kernel = psutil.Process(int(tether.stdout.readline()))
        processes = [kernel, kernel.parent()]
        time.sleep(0.2)
        assert folder.exists()
        tether.stdin.close()
        tether.wait(20)
    assert not folder.exists()
    assert all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


@pytest.mark.parametrize(
    ("cores", "gigabytes", "layout"), [(8, 64, (8, 1)), (16, 17, (4, 4)), (8, 13, (3, 2)), (4, 2, (1, 4))]
)
def test_local_workers_fit_the_cores_and_the_memory(cores, gigabytes, layout):
    assert cluster.local_layout(cores, gigabytes * 10**9) == layout


def test_cores_are_shared_among_all_dask_threads_of_a_host():
    dask_threads = {"tcp://a:1": 1, "tcp://a:2": 3, "tcp://b:1": 32}
    assert cluster.share_of_cores(16, "tcp://a:1", dask_threads) == 4
    assert cluster.share_of_cores(16, "tcp://b:1", dask_threads) == 1


def test_on_a_cluster_an_error_in_one_cell_spares_the_others(monkeypatch):
    def run_cell(cell, threads):
        if cell.name == "full":
            raise OSError("No space left")
        return Outcome({"threads": bytes([threads])})

    monkeypatch.setattr(cluster, "run_cell", run_cell)
    monkeypatch.setattr(cluster, "CPU_COUNT", 12)
    monkeypatch.setenv("OMP_NUM_THREADS", "12")
    with LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as threaded:
        ended = cluster.outcomes([replace(CELL, name="full"), CELL], threaded.scheduler_address)
        assert {cell.name: outcome for cell, outcome in ended} == {
            "full": Outcome(error="OSError: No space left"),
            "one": Outcome({"threads": bytes([3])}),
        }
