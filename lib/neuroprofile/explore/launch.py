"""`neuroprofile explore`: JupyterLab on a scratch copy of the explorer's notebook."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ipykernel.kernelspec import write_kernel_spec

from neuroprofile.explore.choice import environment_naming, finished_run
from neuroprofile.files import PathLike
from neuroprofile.resources import notebook_path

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
