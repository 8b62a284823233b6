import json

import pytest
from distributed import LocalCluster

from neuroprofile.audit.settings import changed
from neuroprofile.serving import cluster
from neuroprofile.study.settings import Settings, preset_settings
from neuroprofile.study.sweep import run_cell
from neuroprofile.study.sweep_grid import Cell

SETTINGS = changed(
    preset_settings("quick"), {"seed": 3, "train_size": None, "classes": ["a b", "-c=d"]}, Settings
)
CELL = Cell("one", None, "quick", ["01_train"], SETTINGS)


@pytest.fixture
def outcome_of(stand_in, tmp_path):
    """Run the cell, with this code in its notebook, and see that it leaves nothing behind."""

    def run(code):
        stand_in("01_train", code)
        (scratch := tmp_path / "scratch").mkdir()
        outcome = run_cell(CELL, 3, str(scratch))
        assert list(scratch.iterdir()) == []
        return outcome

    return run


@pytest.mark.release
def test_a_cell_gets_the_workers_cache_and_threads_but_no_trust_and_small_files_come_back(
    outcome_of, monkeypatch
):
    monkeypatch.setenv("NEUROPROFILE_NETWORK_CACHE", "/nets")
    outcome = outcome_of(
        "import os\n"
        "assert os.environ['OMP_NUM_THREADS'] == os.environ['TF_NUM_INTRAOP_THREADS'] == '3' and not run.trust\n"
        "for name, size in dict(tests=10**6, parts=9, scores=10**6).items():\n"
        "    run.save(name, pd.DataFrame({'text': ['x' * size]}))"
    )
    assert set(outcome) == {"manifest.json", "tables/tests.csv", "tables/01_train.csv", "log.txt"}
    assert json.loads(outcome["manifest.json"])["settings"] == SETTINGS | {"network_cache": "/nets"}


def test_a_failure_comes_back_with_its_message_and_notebook(outcome_of):
    outcome = outcome_of("1 / 0")
    assert outcome["error.txt"].endswith(b"ZeroDivisionError: division by zero\n")
    assert set(outcome) == {"notebooks/01_train.failed.ipynb", "error.txt", "log.txt"}


@pytest.mark.parametrize(
    ("cores", "gigabytes", "layout"), [(8, 64, (8, 1)), (16, 17, (4, 4)), (8, 13, (3, 2)), (4, 2, (1, 4))]
)
def test_local_workers_fit_the_cores_and_the_memory(cores, gigabytes, layout):
    assert cluster.local_layout(cores, gigabytes * 10**9) == layout


def test_on_a_cluster_tasks_share_the_cores_and_an_error_in_one_spares_the_others(monkeypatch):
    def work(task, threads, scratch):
        if task == "full":
            raise OSError("No space left")
        return threads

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
        ended = dict(cluster.spread(work, ["full", "one"], threaded.scheduler_address))
    assert ended["one"] == 3 and repr(ended["full"]) == "OSError('No space left')"
