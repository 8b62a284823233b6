"""Executing a stage's notebook with papermill, in a kernel of its own."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neuroprofile.audit.settings import Values
from neuroprofile.checks import StageFailed, needing
from neuroprofile.storage.bundled import notebook_path
from neuroprofile.storage.files import writing

with needing("study"):
    import papermill
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

_START_SECONDS = 600  # for a kernel to start, which can be very slow on a network disk


def execute(name: str, folder: Path, parameters: Values, environment: Mapping[str, str], bar: bool) -> Path:
    """Execute a stage's notebook on a run folder, and return the executed copy, which waits in the folder's .work/.

    Args:
        name: of the stage.
        folder: the run folder.
        parameters: values for the notebook's parameters cell.
        environment: more variables for the kernel.
        bar: whether to show progress, cell by cell.

    Raises:
        ValueError: if the notebook refused the user's input, or could not write a file.
        StageFailed: for any other failure. A notebook that raised an error is kept as notebooks/NAME.failed.ipynb.
    """
    executed = folder / f".work/{name}.ipynb"
    failed = folder / f"notebooks/{name}.failed.ipynb"
    for path in (executed, failed):
        path.parent.mkdir(exist_ok=True)
    failed.unlink(missing_ok=True)

    class OwnKernel(AsyncKernelManager):
        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            # With no folders to search, "python3" is this interpreter, whatever kernels the user has installed.
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
            options["cwd"] = str(folder / "notebooks")
            options["env"] = {**os.environ, **environment}
            await super().start_kernel(**options)

    logging.getLogger("papermill").setLevel(logging.ERROR)
    try:
        with writing(executed):
            papermill.execute_notebook(
                _escaped(notebook_path(name)),
                _escaped(executed),
                parameters={"run_dir": "..", **parameters},  # so that the copy works after the folder moves
                kernel_name="python3",
                kernel_manager_class=OwnKernel,
                extra_arguments=["--log-level=ERROR", "--HistoryManager.enabled=False"],
                shutdown_kernel="immediate",
                start_timeout=_START_SECONDS,
                progress_bar=bar,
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
    return executed


def _escaped(path: Path) -> str:
    """papermill reads braces in a path as the fields of a template."""
    return str(path).replace("{", "{{").replace("}", "}}")
