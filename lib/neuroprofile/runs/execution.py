"""Executing notebooks with papermill, with live progress."""

import asyncio
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import papermill
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from jupyter_core.utils import ensure_event_loop, run_sync

from neuroprofile.checks import StageFailed
from neuroprofile.display import PROGRESS_FILE
from neuroprofile.files import writing
from neuroprofile.runs.manifest import Manifest
from neuroprofile.runs.stages import BATCH_VARIABLE, TRUST_VARIABLE, notebook_path
from neuroprofile.data.builtin import FOLDER_VARIABLE, named_folder

_START_SECONDS = 600  # a kernel crawls on a cold network disk
_FORGET = "get_ipython().reset(new_session=True); __import__('gc').collect()"
_MOST_KEPT_BYTES = 1.5e9  # that an emptied kernel may still hold; past it, a new one is worth its imports
_LOG_EVERY = 10.0  # seconds between progress lines when they go to a file


class Kernel(KernelManager):
    """Runs one notebook after another, each in an emptied namespace. Imports take most of a small run's time."""

    def __init__(self, folder: Path, log: TextIO, *, trust: bool, environment: Mapping[str, str]) -> None:
        # With no folders to search, "python3" is this interpreter, whatever kernels the user has installed.
        super().__init__(
            kernel_name="python3",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            client_class="jupyter_client.asynchronous.AsyncKernelClient",
        )
        self.folder, self.stream, self.token = folder, log, uuid.uuid4().hex
        self.environment = {
            **environment,
            FOLDER_VARIABLE: str(named_folder() or ""),
            BATCH_VARIABLE: self.token,
            TRUST_VARIABLE: "1" if trust else "",
            PROGRESS_FILE: str(folder / ".work" / "progress"),
        }
        self._clients: list[Any] = []

    def finish(self, name: str, parameters: dict[str, Any]) -> None:
        """Run a stage's notebook to its end, and put the executed copy in `notebooks/`."""
        executed = self.execute(name, {key: value for key, value in parameters.items() if value is not None})
        # papermill takes an interrupt, or sys.exit(0), for success.
        if Manifest(self.folder, None).records.get(name, {}).get("batch") != self.token:
            raise StageFailed(
                f"{name}.ipynb stopped before its last cell. Repeat the command to go on from there."
            )
        executed.replace(self.folder / "notebooks" / executed.name)

    def execute(self, name: str, parameters: dict[str, Any]) -> Path:
        executed, failed = self.folder / f".work/{name}.ipynb", self.folder / f"notebooks/{name}.failed.ipynb"
        for path in (executed, failed):
            path.parent.mkdir(exist_ok=True)
        failed.unlink(missing_ok=True)
        logging.getLogger("papermill").setLevel(logging.ERROR)
        try:
            self._prepare()
            with writing(executed), _relaying(Path(self.environment[PROGRESS_FILE]), self.stream):
                papermill.execute_notebook(
                    # papermill reads braces in a path as fields.
                    *(
                        str(path).replace("{", "{{").replace("}", "}}")
                        for path in (notebook_path(name), executed)
                    ),
                    # Relative, so that the copy still works after the folder moves.
                    parameters={"run_dir": "..", **parameters},
                    kernel_name="python3",
                    km=self,
                    start_timeout=_START_SECONDS,
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                )
        except papermill.PapermillExecutionError as error:
            if error.ename in ("BadInput", "NotWritten"):
                raise ValueError(error.evalue) from error
            executed.replace(failed)
            raise StageFailed(
                f"{name}.ipynb failed in cell [{error.exec_count}]: {error.ename}: {error.evalue}\nSee {failed}"
            ) from error
        except (RuntimeError, TimeoutError) as error:
            raise StageFailed(f"{name}.ipynb lost its kernel, perhaps for lack of memory: {error}") from error
        except KeyboardInterrupt:
            _cancel_pending_tasks()
            raise
        return executed

    def client(self, **options: Any) -> Any:
        self._clients.append(
            super().client(**options)
        )  # papermill leaves open a kernel that it did not start
        return self._clients[-1]

    def stop(self) -> None:
        self._disconnect()
        if self.has_kernel:
            self.shutdown_kernel(now=True)

    def _prepare(self) -> None:
        if self.has_kernel:
            forget = run_sync(self._clients[-1].execute_interactive)
            forget(_FORGET, silent=True, timeout=_START_SECONDS)
            self._disconnect()
            if psutil.Process(self.provisioner.pid).memory_info().rss > _MOST_KEPT_BYTES:  # type: ignore[union-attr]
                self.shutdown_kernel(now=True, restart=True)  # which keeps what a new start needs
        if not self.has_kernel:
            options = ["--log-level=ERROR", "--HistoryManager.enabled=False"]
            directory = str(self.folder / "notebooks")
            self.start_kernel(cwd=directory, env=os.environ | self.environment, extra_arguments=options)

    def _disconnect(self) -> None:
        while self._clients:
            self._clients.pop().stop_channels()


def _cancel_pending_tasks() -> None:
    """An interrupt leaves papermill's tasks on the event loop, to fail noisily when the kernel stops."""
    loop = ensure_event_loop()
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    if tasks:
        loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))


@contextmanager
def _relaying(relay: Path, log: TextIO) -> Iterator[None]:
    """Copy the kernel's progress bars to `log`: as they are to a terminal, thinned out to a file."""
    relay.write_bytes(b"")
    done = threading.Event()

    def copy() -> None:
        last_line = time.monotonic()
        with relay.open(encoding="utf-8", newline="") as stream:
            finished = False
            while not finished:
                finished = done.wait(0.2)
                text = stream.read()
                if not log.isatty():
                    *ended, running = (line.rpartition("\r")[2].strip() for line in text.split("\n"))
                    lines = ended + [running] * (time.monotonic() - last_line > _LOG_EVERY)
                    text = "".join(f"  {line}\n" for line in lines if line)
                if text:
                    print(text, end="", file=log, flush=True)
                    last_line = time.monotonic()

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        relay.unlink(missing_ok=True)
