"""What a worker does with a cell: an ordinary run in a fresh folder, of which the small files come back."""

import io
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from neuroprofile.run.execution import StageFailed
from neuroprofile.run.runner import run_study
from neuroprofile.run.settings import changed
from neuroprofile.run.stages import PER_IMAGE_TABLES
from neuroprofile.run.sweep.grid import Cell

CACHE_VARIABLE = "NEUROPROFILE_NETWORK_CACHE"
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
# These are joined whole, if the sweep has the stage that writes them.
JOINED = ("passing", "detectors", "detectors_no_layers", "false_alarms", "wrong_or_right")
SUMMARISED = ("accuracy", "claims", "tests", *JOINED)
_SMALL_BYTES = 200_000


@dataclass(frozen=True)
class Outcome:
    """`files` are by their path in the run folder. `error` says why the cell failed, if it did."""

    files: dict[str, bytes] = field(default_factory=dict)
    error: str | None = None
    seconds: float = 0.0


def run_cell(cell: Cell, threads: int, scratch: str) -> Outcome:
    """If the worker dies, the run's kernel ends with it, and Dask clears `scratch` when a worker next starts."""
    started, log, error = time.monotonic(), io.StringIO(), None
    cache = os.environ.get(CACHE_VARIABLE)
    settings = changed(cell.settings, {"network_cache": cache} if cache else {})
    with TemporaryDirectory(prefix=f"neuroprofile-{cell.name}-", dir=scratch) as name:
        folder, limits = Path(name), dict.fromkeys(THREAD_VARIABLES, str(threads))
        try:
            run_study(folder, cell.preset, settings, list(cell.stages), log=log, environment=limits)
        except (StageFailed, ValueError) as failure:
            error = str(failure).partition(f"\nSee {folder}")[0]  # that folder is about to go
        kept = folder.glob("notebooks/*.failed.ipynb") if error else _results(folder)
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in kept}
    return Outcome(files | {"log.txt": log.getvalue().encode()}, error, time.monotonic() - started)


def _results(folder: Path) -> list[Path]:
    tables = [
        path
        for path in sorted(folder.glob("tables/*.csv"))
        if path.stem in SUMMARISED
        or (path.stem not in PER_IMAGE_TABLES and path.stat().st_size <= _SMALL_BYTES)
    ]
    return [folder / "manifest.json", *tables]
