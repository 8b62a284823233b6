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
    """Serve the explorer until JupyterLab is shut down, or this process is told to stop."""
    run.require_explorable()
    with TemporaryDirectory(prefix="neuroprofile-explore-") as name:
        served, private = Path(name, "notebook"), Path(name, "jupyter")
        served.mkdir()
        notebook = shutil.copyfile(notebook_path("explore"), served / "explore.ipynb")
        command = [
            *(sys.executable, "-P", "-m", jupyterlab.__name__),
            f"--ServerApp.root_dir={served}",
            f"--LabApp.default_url=/lab/tree/{notebook.name}",
            *(["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        ]
        advice = "The notebook is a scratch copy: download it to keep your changes."
        steps = "Choose Run > Run All Cells there, and Ctrl-C here to stop."
        print(f"Opening {run.folder} in JupyterLab. {steps}\n{advice}", file=sys.stderr)
        # Put this interpreter ahead of any "python3" kernel of the user's, and leave their saved tabs alone.
        (private / "kernels").mkdir(parents=True)
        write_kernel_spec(private / "kernels" / "python3")
        variables = {
            "JUPYTER_PATH": os.pathsep.join(filter(None, [str(private), os.environ.get("JUPYTER_PATH")])),
            "JUPYTERLAB_WORKSPACES_DIR": str(private / "workspaces"),
            RUN_VARIABLE: str(run.folder),
            TRUST_VARIABLE: "1" if run.trust else "",  # always set, so that none is inherited
        }
        _serve(command, os.environ | variables)
    return 0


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
