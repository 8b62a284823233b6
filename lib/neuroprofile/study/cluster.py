"""Spreading cells over a Dask cluster. The only module that imports Dask."""

import logging
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest.mock import patch

import dask
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, LocalCluster, as_completed, get_client, get_worker
from distributed.comm import get_address_host
from distributed.system import MEMORY_LIMIT

from neuroprofile.arrays import usable_cores
from neuroprofile.study.sweep import Cell, Outcome, run_cell

CELL_BYTES = 4 * 10**9
CONNECT_SECONDS = 10


def outcomes(cells: list[Cell], scheduler: str | None) -> Iterator[tuple[Cell, Outcome]]:
    """Each cell as it ends. Dask itself hands the cell of a lost worker to another."""
    workers, threads = local_layout(min(usable_cores(), CPU_COUNT), MEMORY_LIMIT)
    with _existing(scheduler) if scheduler else _local(min(workers, len(cells))) as client:
        task = f"cell-{uuid.uuid4().hex}"  # so that Dask never answers with the result of another sweep
        futures = {
            client.submit(
                _run, cell, None if scheduler else threads, key=(task, place), priority=-place
            ): cell
            for place, cell in enumerate(cells)
        }
        for future in as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = Outcome(error="Every worker that tried it died, perhaps for lack of memory.")
            except Exception as error:  # such as a worker's full disk, which must not stop the other cells
                outcome = Outcome(error=f"{type(error).__name__}: {error}")
            future.release()  # or Dask would run it again if the worker that holds the result were lost
            yield futures[future], outcome


def local_layout(cores: int, memory_bytes: int) -> tuple[int, int]:
    """Workers, and threads for each. Thread counts can change last digits, so the cells left play no part."""
    workers = max(1, min(cores, memory_bytes // CELL_BYTES))
    return workers, cores // workers


def share_of_cores(cores: int, address: str, dask_threads: Mapping[str, int]) -> int:
    """Threads for a cell on the worker at `address`, when each Dask thread on its host may run one."""
    host = get_address_host(address)
    at_once = sum(count for worker, count in dask_threads.items() if get_address_host(worker) == host)
    return max(1, cores // max(1, at_once))


def _run(cell: Cell, threads: int | None) -> Outcome:
    if threads is None:
        share = share_of_cores(CPU_COUNT, get_worker().address, get_client().nthreads())
        threads = min(share, usable_cores())
    return run_cell(cell, threads, get_worker().local_directory)


@contextmanager
def _local(workers: int) -> Iterator[Client]:
    with (
        TemporaryDirectory(prefix="neuroprofile-sweep-", ignore_cleanup_errors=True) as scratch,
        patch.dict(os.environ),  # Dask sets thread variables in this process before it spawns a worker
        dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            local_directory=scratch,
            host="127.0.0.1",
            # None would still serve Dask's health pages, on a fixed port that another cluster may hold.
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,  # Dask would watch the worker, but the run is what uses memory
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def _existing(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Check that it is running and that the "
            "address looks like tcp://HOST:8786, or leave out --scheduler to use this machine."
        ) from error
    with client:
        if not client.nthreads():
            print(f"The scheduler at {address} has no workers yet. Waiting for one.", file=sys.stderr)
        yield client
