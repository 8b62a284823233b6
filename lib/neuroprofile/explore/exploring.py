"""The explorer over a run or an audit: reading the folder, and opening JupyterLab on it."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from neuroprofile.checks import needing
from neuroprofile.serving.folder import ExplorerData, ModelFolder
from neuroprofile.storage.bundled import notebook_path

with needing("study"):
    import jupyterlab
    from ipykernel.kernelspec import write_kernel_spec
    from IPython.display import HTML

    from neuroprofile.explore import ui
    from neuroprofile.explore.panels import Explorer
    from neuroprofile.explore.probe import Probe

# How `neuroprofile explore` tells the notebook which folder to open, and that the user trusts its model.
RUN_VARIABLE = "NEUROPROFILE_EXPLORE_RUN"
TRUST_VARIABLE = "NEUROPROFILE_EXPLORE_TRUST"
# Windows has no SIGHUP.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def explorer_of(run: ModelFolder) -> Explorer:
    """The widgets for a folder's model, detectors and stored failures."""
    data = run.require_explorable().explorer_data()
    suites = {name: run.suite(name) for name in ("suite", "evasion_suite") if run.manifest.has(f"{name}.npz")}
    return Explorer(f"{run.dataset.name}, in {run.folder}", probe_of(run, data), suites, data.missing_suites)


def probe_of(run: ModelFolder, data: ExplorerData) -> Probe:
    """What the explorer uses to run the model and its detectors on one image."""
    has = run.manifest.has
    net = run.classifier(layers=True)
    distances = data.distances[data.distances["set"].isin(data.sets)]
    return Probe(
        dataset=run.dataset,
        testing=run.split("test"),
        net=net,
        fill=data.fill,
        sets=data.sets,
        distances=distances.dropna(subset="distance"),
        profiles=run.profiles() if has("profiles.npz") else None,
        monitor=run.monitor() if has("monitor.npz") else None,
        errors=run.errors(net) if has("errors.npz") else None,
        no_monitor=data.no_monitor,
        fitted_on=data.fitted_on,
    )


def refusal(error: ValueError) -> HTML:
    """What a notebook shows in place of the explorer."""
    return HTML(ui.card(ui.heading("The explorer cannot open."), ui.lines(str(error))))


def open_explorer(run: ModelFolder) -> int:
    """Serve a scratch copy of the explorer's notebook, until JupyterLab shuts down or this process is told to stop.

    Returns:
        0, as the command's exit status. If JupyterLab fails, OSError is raised.
    """
    run.require_explorable()
    with TemporaryDirectory(prefix="neuroprofile-explore-") as scratch:
        served_folder = Path(scratch, "notebook")
        served_folder.mkdir()
        shutil.copyfile(notebook_path("explore"), served_folder / "explore.ipynb")
        command = [
            sys.executable,
            "-P",  # import nothing from the current directory
            "-m",
            jupyterlab.__name__,
            f"--ServerApp.root_dir={served_folder}",
            "--LabApp.default_url=/lab/tree/explore.ipynb",
        ]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            command.append("--allow-root")
        print(
            f"Opening {run.folder} in JupyterLab. Choose Run > Run All Cells there, and Ctrl-C here to stop.\n"
            "The notebook is a temporary copy. Download it to keep your changes.",
            file=sys.stderr,
        )
        _serve(command, _jupyter_environment(run, Path(scratch, "jupyter")))
    return 0


def _jupyter_environment(run: ModelFolder, private_folder: Path) -> dict[str, str]:
    """The environment variables that tell the notebook about `run`, and give Jupyter a folder of its own.

    A kernel for this interpreter is written into that folder, and takes precedence over any "python3" kernel of the
    user's. The open tabs are saved there too, so that the user's own stay as they are.
    """
    kernels = private_folder / "kernels"
    kernels.mkdir(parents=True)
    write_kernel_spec(kernels / "python3")
    search_path = str(private_folder)
    if users_path := os.environ.get("JUPYTER_PATH"):
        search_path += os.pathsep + users_path
    return os.environ | {
        "JUPYTER_PATH": search_path,
        "JUPYTERLAB_WORKSPACES_DIR": str(private_folder / "workspaces"),
        RUN_VARIABLE: str(run.folder),
        TRUST_VARIABLE: "1" if run.trust else "",  # always set, so that trust is never inherited
    }


def _serve(command: list[str], environment: dict[str, str]) -> None:
    """Run JupyterLab until it ends, and pass on any signal to stop.

    JupyterLab runs detached from the terminal. It therefore hears of Ctrl-C only once, from this process, and shuts
    its kernels down without asking for confirmation.
    """
    server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
    earlier_handlers = {}
    for number in _STOP_SIGNALS:
        earlier_handlers[number] = signal.signal(number, lambda *_: server.terminate())
    try:
        status = server.wait()
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
    if status not in (0, -signal.SIGTERM):  # the latter if it was stopped while still starting
        raise OSError(f"JupyterLab ended with status {status}. Its messages above say why.")
