"""Executing one notebook with papermill, in this environment's own kernel, with live progress."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from neuroprofile.progress import PROGRESS_FILE
from neuroprofile.study.resources import notebook_path

_LOG_EVERY = 10.0  # seconds between progress lines when they go to a file


class StageFailed(RuntimeError):
    pass


class _OwnKernel(AsyncKernelManager):
    """With no folders to search, "python3" is this interpreter, whatever kernels the user has installed."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)


def execute(name: str, folder: Path, parameters: dict[str, Any], environment: dict[str, str]) -> Path:
    """Run a notebook on a run folder and return the executed copy, still outside `notebooks/`."""
    executed, relay = (folder / ".work" / f"{name}{suffix}" for suffix in (".ipynb", ".progress"))
    failed = folder / "notebooks" / f"{name}.failed.ipynb"
    for parent in (executed.parent, failed.parent):
        parent.mkdir(exist_ok=True)
    logging.getLogger("papermill").setLevel(logging.ERROR)
    try:
        with _relaying(relay), patch.dict(os.environ, environment | {PROGRESS_FILE: str(relay)}):
            papermill.execute_notebook(
                # papermill reads braces in a path as fields.
                *(
                    str(path).replace("{", "{{").replace("}", "}}")
                    for path in (notebook_path(name), executed)
                ),
                # Relative, so that the copy still works after the folder moves.
                parameters={"run_dir": "..", **parameters},
                cwd=failed.parent,
                kernel_name="python3",
                kernel_manager_class=_OwnKernel,
                extra_arguments=["--log-level=ERROR", "--HistoryManager.enabled=False"],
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
    failed.unlink(missing_ok=True)
    return executed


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
