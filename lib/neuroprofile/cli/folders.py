"""Opening a folder that may hold an audit or a study's run, for `score`, `explore` and the explorer's notebook."""

import os
from contextlib import suppress
from pathlib import Path

from neuroprofile.audit.folder import AuditFolder
from neuroprofile.serving.folder import ModelFolder
from neuroprofile.storage.bundled import default_run_folder
from neuroprofile.storage.files import PathLike
from neuroprofile.storage.manifest import AUDIT, stated_format
from neuroprofile.study.folder import Run

_USUAL_FOLDERS = ("paper", "quick", "lab", "audit")  # the defaults under runs/, in order of preference


def open_folder(folder: PathLike, *, trust: bool = False) -> ModelFolder:
    """The audit or the run in `folder`. Any other folder is opened as a run, which then says what is wrong."""
    if stated_format(Path(folder).expanduser()) == AUDIT.format:
        return AuditFolder(folder, trust=trust)
    return Run(folder, trust=trust)


def show_explorer(run_dir: PathLike | None = None, *, trust: bool = False) -> object:
    """The interactive explorer of a finished run or audit, for a notebook to display.

    Args:
        run_dir: the folder. By default it is the one that `neuroprofile explore` named, or else the first
            finished one of runs/paper, runs/quick, runs/lab and runs/audit.
        trust: let the folder's model run code from its file.

    Returns:
        The widgets, or a card that says why the folder cannot be opened.

    Example:
        >>> from neuroprofile import show_explorer
        >>> explorer = show_explorer(audit.folder)
    """
    from neuroprofile.explore import exploring  # needs IPython and the widgets

    try:
        return exploring.explorer_of(chosen_folder(run_dir, trust=trust))
    except ValueError as error:
        return exploring.refusal(error)


def chosen_folder(run_dir: PathLike | None, *, trust: bool) -> ModelFolder:
    """`run_dir`, or else the folder that the command named, or else the first finished one of the usual folders."""
    from neuroprofile.explore.exploring import RUN_VARIABLE, TRUST_VARIABLE

    if run_dir is not None:
        return open_folder(run_dir, trust=trust)
    if named := os.environ.get(RUN_VARIABLE):
        # The command's trust covers the folder that it named, and no other.
        return open_folder(named, trust=trust or os.environ.get(TRUST_VARIABLE) == "1")
    for name in _USUAL_FOLDERS:
        run = open_folder(default_run_folder(name), trust=trust)
        with suppress(ValueError):
            return run.require_explorable()
    quick = default_run_folder("quick")
    raise ValueError(
        f"There is no finished run in {quick.parent}. Make one with: neuroprofile run --preset quick --out {quick}"
    )
