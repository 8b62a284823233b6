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

TASK_BYTES = 4 * 10**9  # the memory allowed for one run of a sweep, which limits the number of local workers
CONNECT_SECONDS = 10  # to reach an existing scheduler
_TASKS_PER_THREAD = 4  # submitted ahead, so that no worker idles while few results wait in memory


def spread(work: Callable, tasks: list, scheduler: str | None) -> Generator[tuple[Any, Any], None, None]:
    """Call `work(task, threads, scratch_folder)` for each task, on the `scheduler` or on a new local cluster.

    Yields each task as it ends, with its result or its exception.
    """
    if not tasks:
        return
    # The number of threads can change a result's last digits, so it must not depend on the number of tasks.
    workers, threads = local_layout(min(usable_cores(), CPU_COUNT), MEMORY_LIMIT)
    with _existing(scheduler) if scheduler else _local(min(workers, len(tasks))) as client:
        call = partial(_on_worker, work, None if scheduler else threads)
        futures = client.map(call, tasks, pure=False)
        task_of = dict(zip(futures, tasks, strict=True))
        for future in as_completed(futures, loop=client.loop):
            try:
                result = future.result()
            except Exception as error:  # one task's failure must not stop the others
                result = error
            future.release()  # or Dask would run it again if the worker that holds the result were lost
            yield task_of[future], result


def in_order(work: Callable, tasks: Iterable, workers: int | None, scheduler: str | None) -> Iterator[Any]:
    """`map(work, tasks)` on the `scheduler`, or on so many local `workers`. Dask repeats a lost worker's tasks."""
    with _existing(scheduler) if scheduler else _local(workers or 1) as client:
        n_threads = max(1, sum(client.nthreads().values()))
        waiting: deque[Any] = deque()
        for task in tasks:
            waiting.append(client.submit(work, task, pure=False))
            if len(waiting) > _TASKS_PER_THREAD * n_threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def local_layout(cores: int, memory_bytes: int) -> tuple[int, int]:
    """How many workers fit on a machine, and the threads for each."""
    workers = max(1, min(cores, memory_bytes // TASK_BYTES))
    return workers, cores // workers


def _on_worker(work: Callable, threads: int | None, task: Any) -> Any:
    """Without `threads`, the host's cores are shared among its Dask threads, each of which may have a task."""
    if threads is None:
        host = get_address_host(get_worker().address)
        workers = get_client().nthreads()
        at_once = sum(count for address, count in workers.items() if get_address_host(address) == host)
        threads = min(max(1, CPU_COUNT // max(1, at_once)), usable_cores())
    return work(task, threads, get_worker().local_directory)


@contextmanager
def _local(workers: int) -> Iterator[Client]:
    """A client of a new cluster of processes, which only this machine can reach, and which ends with the block."""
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
    """A client of the scheduler at this address."""
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Check that it is running and that the "
            "address has the form tcp://HOST:8786, or leave out --scheduler."
        ) from error
    if not client.nthreads():
        print(f"The scheduler at {address} has no workers yet. Waiting for one.", file=sys.stderr)
    return client
