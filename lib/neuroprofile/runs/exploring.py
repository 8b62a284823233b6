"""Which run to explore, and how `neuroprofile explore` tells that to the notebook."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ipykernel.kernelspec import write_kernel_spec
from IPython.display import HTML

from neuroprofile.explore.panels import Explorer
from neuroprofile.explore.widgets import card, heading, lines
from neuroprofile.files import PathLike
from neuroprofile.runs.folder import Run
from neuroprofile.runs.manifest import AUDIT
from neuroprofile.runs.stages import default_run_folder, notebook_path

NEEDED_STAGE = "04_derive_data"
_RUN_VARIABLE, _TRUST_VARIABLE = "NEUROPROFILE_EXPLORE_RUN", "NEUROPROFILE_EXPLORE_TRUST"
_USUAL_RUNS = ("paper", "quick", "lab", "audit")


def finished_run(folder: PathLike, *, trust: bool) -> Run:
    run = Run(folder, trust=trust)
    run.require(NEEDED_STAGE)
    return run


def environment_naming(run: Run) -> dict[str, str]:
    """Variables under which `chosen_run` finds this run. Trust is always set, so that none is inherited."""
    return {_RUN_VARIABLE: str(run.folder), _TRUST_VARIABLE: "1" if run.trust else ""}


def chosen_run(run_dir: PathLike | None, *, trust: bool) -> Run:
    """The run in `run_dir`, else the one that the command named, else the first finished of the usual ones."""
    if run_dir is not None:
        return finished_run(run_dir, trust=trust)
    if named := os.environ.get(_RUN_VARIABLE):
        # The command's trust covers the run that it named, and no other.
        return finished_run(named, trust=trust or os.environ.get(_TRUST_VARIABLE) == "1")
    for name in _USUAL_RUNS:
        run = Run(default_run_folder(name), trust=trust)
        if run.manifest.stands(NEEDED_STAGE) or run.manifest.stands(AUDIT.first):
            return run
    quick = default_run_folder("quick")
    raise ValueError(
        f"There is no finished run in {quick.parent}. Make one with: neuroprofile run --preset quick --out {quick}"
    )


_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def open_explorer(run_dir: PathLike, *, trust: bool = False) -> int:
    """Serve the explorer until JupyterLab is shut down, or this process is told to stop."""
    run = finished_run(run_dir, trust=trust)
    with TemporaryDirectory(prefix="neuroprofile-explore-") as name:
        served, private = Path(name, "notebook"), Path(name, "jupyter")
        served.mkdir()
        notebook = shutil.copyfile(notebook_path("explore"), served / "explore.ipynb")
        command = [
            *(sys.executable, "-P", "-m", "jupyterlab"),
            f"--ServerApp.root_dir={served}",
            f"--LabApp.default_url=/lab/tree/{notebook.name}",
            *(["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        ]
        print(
            f"Opening {run.folder} in JupyterLab. Choose Run > Run All Cells there, and Ctrl-C here to stop.\n"
            "The notebook is a scratch copy: download it to keep your changes.",
            file=sys.stderr,
        )
        _serve(command, os.environ | environment_naming(run) | _own_kernel_and_tabs(private))
    return 0


def _own_kernel_and_tabs(folder: Path) -> dict[str, str]:
    """Put this interpreter ahead of any "python3" kernel of the user's, and leave their saved tabs alone."""
    (folder / "kernels").mkdir(parents=True)
    write_kernel_spec(folder / "kernels" / "python3")
    return {
        "JUPYTER_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("JUPYTER_PATH")])),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
    }


def _serve(command: list[str], environment: dict[str, str]) -> None:
    # Away from the terminal, JupyterLab hears of Ctrl-C once, from us, and shuts its kernels down unasked.
    server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
    before = {number: signal.signal(number, lambda *_: server.terminate()) for number in _STOP_SIGNALS}
    try:
        status = server.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if status not in (0, -signal.SIGTERM):  # the latter if it was stopped while still starting
        raise OSError(f"JupyterLab ended with status {status}. Its messages above say why.")


def explore(run_dir: PathLike | None = None, *, trust: bool = False) -> Explorer | HTML:
    """The explorer for the run that `chosen_run` finds, or else what to do about there being none."""
    try:
        return Explorer(chosen_run(run_dir, trust=trust))
    except ValueError as error:
        return HTML(card(heading("The explorer cannot open."), lines(str(error))))
