"""Spreading heavy tasks over a Dask cluster: one that is running, or a new one on this machine."""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, as_completed, get_client, get_worker
from distributed.comm import get_address_host
from distributed.system import MEMORY_LIMIT

from neuroprofile.arrays import usable_cores

TASK_BYTES = 4 * 10**9
CONNECT_SECONDS = 10


def spread(work: Callable, tasks: list, scheduler: str | None) -> Generator[tuple[Any, Any], None, None]:
    """Each task as it ends, with the result or the exception of `work(task, threads, scratch_folder)`."""
    if not tasks:
        return
    # Thread counts can change last digits, so the number of tasks plays no part in them.
    workers, threads = local_layout(min(usable_cores(), CPU_COUNT), MEMORY_LIMIT)
    with _existing(scheduler) if scheduler else _local(min(workers, len(tasks))) as client:
        call = partial(_on_worker, work, None if scheduler else threads)
        futures = dict(zip(client.map(call, tasks, pure=False), tasks, strict=True))
        for future in as_completed(futures, loop=client.loop):
            try:
                result = future.result()
            except Exception as error:  # one task's failure must not stop the others
                result = error
            future.release()  # or Dask would run it again if the worker that holds the result were lost
            yield futures[future], result


def in_order(work: Callable, tasks: Iterable, workers: int | None, scheduler: str | None) -> Iterator[Any]:
    """`map(work, tasks)`, with only a few results waiting. Dask does a lost worker's tasks again."""
    with _existing(scheduler) if scheduler else _local(workers or 1) as client:
        ahead, waiting = 4 * max(1, sum(client.nthreads().values())), deque[Any]()
        for task in tasks:
            waiting.append(client.submit(work, task, pure=False))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def local_layout(cores: int, memory_bytes: int) -> tuple[int, int]:
    """How many workers fit on a machine, and the threads for each."""
    workers = max(1, min(cores, memory_bytes // TASK_BYTES))
    return workers, cores // workers


def _on_worker(work: Callable, threads: int | None, task: Any) -> Any:
    if threads is None:  # each Dask thread on this host may be running a task
        host, workers = get_address_host(get_worker().address), get_client().nthreads()
        at_once = sum(count for address, count in workers.items() if get_address_host(address) == host)
        threads = min(max(1, CPU_COUNT // max(1, at_once)), usable_cores())
    return work(task, threads, get_worker().local_directory)


@contextmanager
def _local(workers: int) -> Iterator[Client]:
    with (
        TemporaryDirectory(prefix="neuroprofile-workers-", ignore_cleanup_errors=True) as scratch,
        patch.dict(os.environ),  # Dask sets thread variables in this process before it spawns a worker
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            local_directory=scratch,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # None would still serve Dask's health pages, on a fixed port
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,  # Dask would watch the worker, but its child is what uses memory
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def _existing(address: str) -> Client:
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        remedy = "Check that it runs at tcp://HOST:8786 or the like, or leave out --scheduler."
        raise ValueError(f"Cannot reach a Dask scheduler at {address} ({error}). {remedy}") from error
    if not client.nthreads():
        print(f"The scheduler at {address} has no workers yet. Waiting for one.", file=sys.stderr)
    return client
