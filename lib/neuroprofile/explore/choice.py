"""Which run to explore, and how `neuroprofile explore` tells that to the notebook."""

import os

from neuroprofile.files import PathLike
from neuroprofile.resources import default_run_folder
from neuroprofile.run.folder import Run
from neuroprofile.run.manifest import AUDIT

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
