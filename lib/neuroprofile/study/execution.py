"""Executing one notebook with papermill, with live progress."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import papermill
from jupyter_core.utils import ensure_event_loop

from neuroprofile.arrays import usable_cores
from neuroprofile.study.kernels import Kernel
from neuroprofile.study.resources import notebook_path

_START_SECONDS = 600  # it covers the imports, which crawl on a cold network disk
_LOG_EVERY = 10.0  # seconds between progress lines when they go to a file


class StageFailed(RuntimeError):
    pass


def execute(kernel: Kernel, parameters: dict[str, Any], following: Kernel | None) -> Path:
    """Run the kernel's notebook and return the executed copy, still outside `notebooks/`.

    The `following` kernel starts meanwhile, since imports take most of a small run's time.
    """
    name, folder = kernel.stage, kernel.folder
    executed, failed = folder / ".work" / f"{name}.ipynb", folder / "notebooks" / f"{name}.failed.ipynb"
    executed.parent.mkdir(exist_ok=True)
    logging.getLogger("papermill").setLevel(logging.ERROR)
    failed.unlink(missing_ok=True)
    kernel.start()
    if following and usable_cores() > 1:
        following.start()
    try:
        with _relaying(kernel.progress_file):
            papermill.execute_notebook(
                # papermill reads braces in a path as fields.
                *(
                    str(path).replace("{", "{{").replace("}", "}}")
                    for path in (notebook_path(name), executed)
                ),
                # Relative, so that the copy still works after the folder moves.
                parameters={"run_dir": "..", **parameters},
                kernel_name="python3",
                km=kernel,
                start_timeout=_START_SECONDS,
                progress_bar=False,
                request_save_on_cell_execute=False,
            )
    except papermill.PapermillExecutionError as error:
        if error.ename == "BadInput":
            raise ValueError(error.evalue) from error
        executed.replace(failed)
        raise StageFailed(
            f"{name}.ipynb failed in cell [{error.exec_count}]: {error.ename}: {error.evalue}\nSee {failed}"
        ) from error
    except RuntimeError as error:
        raise StageFailed(f"{name}.ipynb lost its kernel, perhaps for lack of memory: {error}") from error
    except KeyboardInterrupt:
        _cancel_pending_tasks()
        raise
    return executed


def _cancel_pending_tasks() -> None:
    """An interrupt leaves papermill's tasks on the event loop, to fail noisily when the kernel stops."""
    loop = ensure_event_loop()
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    if tasks:
        loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))


@contextmanager
def _relaying(relay: Path) -> Iterator[None]:
    """Copy the kernel's progress bars to our stderr: as they are to a terminal, thinned out to a log."""
    relay.write_bytes(b"")
    done = threading.Event()

    def copy() -> None:
        last_line = time.monotonic()
        with relay.open(encoding="utf-8", newline="") as stream:
            finished = False
            while not finished:
                finished = done.wait(0.2)
                text = stream.read()
                if not sys.stderr.isatty():
                    *ended, running = (line.rpartition("\r")[2].strip() for line in text.split("\n"))
                    lines = ended + [running] * (time.monotonic() - last_line > _LOG_EVERY)
                    text = "".join(f"  {line}\n" for line in lines if line)
                if text:
                    print(text, end="", file=sys.stderr, flush=True)
                    last_line = time.monotonic()

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        relay.unlink(missing_ok=True)
