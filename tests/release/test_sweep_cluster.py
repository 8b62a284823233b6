"""A real sweep, through a scheduler and two worker processes, one of which is killed."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from distributed import Client
from distributed.system import MEMORY_LIMIT

from neuroprofile.serving.cluster import local_layout
from neuroprofile.storage.tables import read_table

pytestmark = pytest.mark.release

# The cells differ only after training, so that the later runs take their network from the cache.
GRID = """
preset: quick
stages: 01-05
settings: {data: digits, network: mlp, width: 16, epochs: 5, batch_size: 16, learning_rate: 0.01,
           train_size: 300, test_size: 100, noise_size: 50, rotation_size: 30, bounded_size: 10}
grid: {c: [0.5, 1, 2]}
"""
PATIENCE = 900


@contextmanager
def started(module, *arguments, **variables):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, what, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.1)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_midway(worker, scratch):
    """Kill the worker once its cell has finished the first stage, and see that it leaves nothing running."""
    wait_for(lambda: any(scratch.rglob("notebooks/01_train.ipynb")), "a cell", PATIENCE)
    [folder] = (path.parent for path in scratch.rglob("manifest.json"))
    wait_for(psutil.Process(worker.pid).children, "the next stage's kernel", 30)
    descendants = psutil.Process(worker.pid).children(recursive=True)
    assert any(process.cwd() == str(folder / "notebooks") for process in descendants)
    assert not (folder / "tables/claims.csv").exists()
    worker.kill()
    wait_for(lambda: all(map(has_ended, descendants)), "the abandoned run to end", 30)


def test_a_sweep_that_loses_a_worker_gives_the_tables_of_an_undisturbed_one(tmp_path, monkeypatch):
    (grid := tmp_path / "grid.yml").write_text(GRID)
    disturbed, calm, contact = tmp_path / "disturbed", tmp_path / "calm", tmp_path / "scheduler.json"
    monkeypatch.setenv("NEUROPROFILE_NETWORK_CACHE", str(tmp_path / "networks"))
    loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")

    with ExitStack() as stack:
        stack.enter_context(
            started("distributed.cli.dask_scheduler", *loopback, "--port", 0, "--scheduler-file", contact)
        )
        wait_for(contact.exists, "the scheduler", 60)
        client = stack.enter_context(Client(scheduler_file=str(contact), set_as_default=False))
        address, workers = client.scheduler.address, {}
        for name in ("victim", "survivor"):
            (tmp_path / name).mkdir()
            # With no nanny, the process that we start is the worker, and nothing restarts it.
            options = (address, *loopback, "--no-nanny", "--nthreads", 1)
            workers[name] = stack.enter_context(
                started(
                    "distributed.cli.dask_worker", *options, TMPDIR=str(tmp_path / name), OMP_NUM_THREADS="1"
                )
            )
        client.wait_for_workers(2, timeout=60)
        sweep = stack.enter_context(
            started("neuroprofile", "sweep", grid, "--out", disturbed, "--scheduler", address)
        )
        kill_midway(workers["victim"], tmp_path / "victim")
        assert sweep.wait(PATIENCE) == 0
        assert len(client.nthreads()) == 1

    # As many cores as fit workers, so that these cells get one thread too: counts can change last digits.
    cores, _ = local_layout(2, MEMORY_LIMIT)
    with started("neuroprofile", "sweep", grid, "--out", calm, OMP_NUM_THREADS=str(cores)) as sweep:
        assert sweep.wait(PATIENCE) == 0

    cells = read_table(disturbed / "cells.csv")
    assert cells["status"].tolist() == ["done"] * 3
    for name in ("cells", "claims", "deltas"):
        assert read_table(disturbed / f"{name}.csv")["cell"].unique().tolist() == cells["cell"].tolist()
        assert (disturbed / f"{name}.csv").read_text() == (calm / f"{name}.csv").read_text()
    assert read_table(disturbed / "deltas.csv").groupby("cell")["cliffs_delta"].sum().nunique() == 3
