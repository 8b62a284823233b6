"""The explorer over a run or an audit: choosing the folder, reading it, and opening JupyterLab on it."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from neuroprofile.checks import needing
from neuroprofile.files import PathLike
from neuroprofile.runs.folder import Run
from neuroprofile.runs.manifest import AUDIT
from neuroprofile.runs.stages import default_run_folder, notebook_path

with needing("study"):
    import jupyterlab
    from ipykernel.kernelspec import write_kernel_spec
    from IPython.display import HTML

    from neuroprofile.explore import ui
    from neuroprofile.explore.panels import Explorer
    from neuroprofile.explore.probe import Probe

_NEEDED_STAGE = "04_derive_data"
_SUITE_STAGES = {"suite": "07_transformations", "evasion_suite": "08_monitor"}
_USUAL_RUNS = ("paper", "quick", "lab", "audit")
_RUN_VARIABLE, _TRUST_VARIABLE = "NEUROPROFILE_EXPLORE_RUN", "NEUROPROFILE_EXPLORE_TRUST"
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def explore(run_dir: PathLike | None = None, *, trust: bool = False) -> Explorer | HTML:
    """The explorer for the run that `chosen_run` finds, or else what to do about there being none."""
    try:
        return explorer_of(chosen_run(run_dir, trust=trust))
    except ValueError as error:
        return HTML(ui.card(ui.heading("The explorer cannot open."), ui.lines(str(error))))


def chosen_run(run_dir: PathLike | None, *, trust: bool) -> Run:
    """The run in `run_dir`, else the one that the command named, else the first finished of the usual ones."""
    if run_dir is not None:
        return finished_run(run_dir, trust=trust)
    if named := os.environ.get(_RUN_VARIABLE):
        # The command's trust covers the run that it named, and no other.
        return finished_run(named, trust=trust or os.environ.get(_TRUST_VARIABLE) == "1")
    for name in _USUAL_RUNS:
        run = Run(default_run_folder(name), trust=trust)
        if run.manifest.stands(_NEEDED_STAGE) or run.manifest.stands(AUDIT.first):
            return run
    quick = default_run_folder("quick")
    command = f"neuroprofile run --preset quick --out {quick}"
    raise ValueError(f"There is no finished run in {quick.parent}. Make one with: {command}")


def finished_run(folder: PathLike, *, trust: bool) -> Run:
    return Run(folder, trust=trust).require(_NEEDED_STAGE)


def explorer_of(run: Run) -> Explorer:
    suites = {name: run.suite(name) for name in _SUITE_STAGES if run.manifest.has(f"{name}.npz")}
    stages = () if run.manifest.kind == AUDIT else _SUITE_STAGES.values()
    lacking = [stage for stage in stages if not run.manifest.stands(stage)]
    return Explorer(f"{run.dataset.name}, in {run.folder}", probe_of(run), suites, lacking)


def probe_of(run: Run) -> Probe:
    """An audit has the distances of its test images alone, and no training activations to fit on again."""
    has, net = run.manifest.has, run.classifier(layers=True)
    profiles = run.profiles() if has("profiles.npz") else None
    if is_audit := run.manifest.kind == AUDIT:
        sets, fill = ["test"], run.facts("data/design")["draws"]["border"]
        no_monitor = "None: the audit had too few images."
        none = pd.DataFrame(columns=["set", "prediction", "distance"], dtype=float)
        table = run.table("real_distances") if profiles else none
    else:
        sets, table = ["train", "test", "noise", "rotation"], run.table("distances")
        no_monitor = "None in this run: stage 08_monitor adds it."
        fill = run.fill(run.settings_of("04_derive_data").border)
        fitted = run.counted("train", run.settings_of("03_density").correct_only)[0]
        rows, train = np.searchsorted(run.split("train").rows, fitted.rows), run.trace("train")
    return Probe(
        dataset=run.dataset,
        testing=run.split("test"),
        net=net,
        fill=fill,
        sets=sets,
        distances=table[table["set"].isin(sets)].dropna(subset="distance"),
        profiles=profiles,
        monitor=run.monitor() if has("monitor.npz") else None,
        errors=run.errors(net) if has("errors.npz") else None,
        no_monitor=no_monitor,
        fitted_on=None if is_audit else lambda k, neuron: train.activations[rows[fitted.labels == k], neuron],
    )


def open_explorer(run_dir: PathLike, *, trust: bool = False) -> int:
    """Serve the explorer until JupyterLab is shut down, or this process is told to stop."""
    run = finished_run(run_dir, trust=trust)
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
            _RUN_VARIABLE: str(run.folder),
            _TRUST_VARIABLE: "1" if trust else "",  # always set, so that none is inherited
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
