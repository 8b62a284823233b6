"""`make beyond-images`: repeat the paper's experiment on text and on a table, and publish it as the reference."""

import shutil
import sys
from pathlib import Path
from typing import Any

import nbformat
from reference import with_outputs

from neuroprofile.checks import StageFailed
from neuroprofile.storage.bundled import ROOT, notebook_path
from neuroprofile.storage.files import write_text
from neuroprofile.study.beyond_images.public_data import PublicData
from neuroprofile.study.beyond_images.results import NOTEBOOK, PROVENANCE_FILE, TABLES
from neuroprofile.study.execution import execute

_NOTE = "*The outputs below are those of the reference run. Run All writes yours to `runs/beyond_images`.*"


def repeat(root: Path, **parameters: Any) -> None:
    """Execute the notebook in runs/, then copy its tables to data/reference/ and its outputs to notebooks/."""
    # Checked here, so that missing data is reported before a kernel starts.
    data = PublicData()
    folder = root / "runs" / NOTEBOOK
    folder.mkdir(parents=True, exist_ok=True)
    parameters["data_dir"] = str(data.folder)
    # The model's progress bar is a widget, which a stored notebook cannot show.
    environment = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    executed = execute(NOTEBOOK, folder, parameters, environment, bar=sys.stderr.isatty())

    reference = root / "data" / "reference" / NOTEBOOK
    reference.mkdir(parents=True, exist_ok=True)
    for name in (*(f"{table}.csv" for table in TABLES), PROVENANCE_FILE):
        shutil.copyfile(folder / name, reference / name)
    notebook = with_outputs(notebook_path(NOTEBOOK), executed, note=_NOTE)
    write_text(root / "notebooks" / f"{NOTEBOOK}.ipynb", nbformat.writes(notebook) + "\n")


if __name__ == "__main__":
    try:
        repeat(ROOT)
    except (ValueError, StageFailed) as error:
        sys.exit(str(error))
