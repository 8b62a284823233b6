import json
from dataclasses import replace

import pytest
from distributed import LocalCluster

from neuroprofile.runs.settings import changed, preset_settings
from neuroprofile.study import cluster
from neuroprofile.study.sweep import Cell, Outcome, run_cell

SETTINGS = changed(preset_settings("quick"), {"seed": 3, "train_size": None, "classes": ["a b", "-c=d"]})
CELL = Cell("one", None, "quick", ("01_train",), SETTINGS)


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


def test_a_cell_gets_the_workers_cache_and_threads_but_no_trust_and_small_files_come_back(
    outcome_of, monkeypatch
):
    monkeypatch.setenv("NEUROPROFILE_NETWORK_CACHE", "/nets")
    outcome = outcome_of(
        "import os\n"
        "assert os.environ['OMP_NUM_THREADS'] == os.environ['TF_NUM_INTRAOP_THREADS'] == '3' and not run.trust\n"
        "for name, size in dict(tests=10**6, distances=9, scores=10**6).items():\n"
        "    run.save(name, pd.DataFrame({'text': ['x' * size]}))"
    )
    assert outcome.error is None
    assert set(outcome.files) == {"manifest.json", "tables/tests.csv", "tables/01_train.csv", "log.txt"}
    assert json.loads(outcome.files["manifest.json"])["settings"] == SETTINGS | {"network_cache": "/nets"}


def test_a_failure_comes_back_with_its_message_and_notebook(outcome_of):
    outcome = outcome_of("1 / 0")
    assert outcome.error.endswith("ZeroDivisionError: division by zero")
    assert set(outcome.files) == {"notebooks/01_train.failed.ipynb", "log.txt"}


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
    def answer(cell, threads, scratch):
        if cell.name == "full":
            raise OSError("No space left")
        return Outcome({"threads": bytes([threads])})

    monkeypatch.setattr(cluster, "run_cell", answer)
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
