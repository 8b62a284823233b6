"""What the benchmarks share: a finished run, a stopwatch and one way to print a ratio."""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from neuroprofile.study.folder import Run

Result = TypeVar("Result")


def run_from_arguments(description: str | None, stage: str) -> Run:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("run_dir", nargs="?", default="runs/paper")
    run = Run(parser.parse_args().run_dir)
    try:
        run.require(stage)
    except ValueError as error:
        parser.error(str(error))
    return run


def timed(work: Callable[[], Result], repeats: int = 3) -> tuple[float, Result]:
    """The fastest of some tries, in seconds, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def after_a_pause(work: Callable[[], Any]) -> float:
    time.sleep(0.15)  # the threads of the last try spin for a while
    return timed(work, 1)[0]


def _has_own_program(child: psutil.Process) -> bool:
    return child.cmdline() != psutil.Process(child.ppid()).cmdline()


def memory_of(command: list[Any], environment: dict[str, str] | None = None) -> Iterator[int]:
    """Run it, and give the resident bytes of all its processes together, five times a second."""
    with psutil.Popen(command, env=os.environ | (environment or {})) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # Until a new child has loaded its own program, it reports its parent's memory as its own.
                children = [each for each in process.children(True) if _has_own_program(each)]
                yield sum(each.memory_info().rss for each in (process, *children))
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(process.returncode)


def measured(command: list[Any], environment: dict[str, str] | None = None) -> tuple[float, int]:
    """Seconds, and peak memory."""
    start = time.perf_counter()
    peak = max(memory_of(command, environment))
    return time.perf_counter() - start, peak


def show_ratio(what: str, top: float, bottom: float) -> None:
    print(f"{what}: {top / bottom:.3g} ({top:.3g} s / {bottom:.3g} s)", flush=True)
