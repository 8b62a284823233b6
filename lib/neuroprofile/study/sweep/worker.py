"""What a worker does with a cell: an ordinary run in a fresh folder, of which the small files come back."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from neuroprofile.study.stages import PER_IMAGE_TABLES
from neuroprofile.study.sweep.cell import Cell, Outcome

CACHE_VARIABLE = "NEUROPROFILE_NETWORK_CACHE"
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
_TETHER = Path(__file__).with_name("tether.py")
_SUMMARISED = ("accuracy", "claims", "tests", "detectors", "false_alarms")
_SMALL_BYTES = 200_000


def run_cell(cell: Cell, threads: int) -> Outcome:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix=f"neuroprofile-{cell.name}-") as scratch:
        folder, log = Path(scratch, "run"), Path(scratch, "log.txt")
        with (
            log.open("wb") as stream,
            subprocess.Popen(
                [sys.executable, "-P", str(_TETHER), scratch, *run_command(cell, folder)],
                stdin=subprocess.PIPE,
                stdout=stream,
                stderr=subprocess.STDOUT,
                env=os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads)),
                start_new_session=True,  # the tether must survive a signal to the worker's group, to clear up
            ) as process,
        ):
            failed = process.wait() != 0
        kept = list(folder.glob("notebooks/*.failed.ipynb")) if failed else _results(folder)
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in kept}
        files["log.txt"] = log.read_bytes()
    error = _reason(files["log.txt"].decode(errors="replace"), scratch) if failed else None
    return Outcome(files, error, time.monotonic() - started)


def run_command(cell: Cell, folder: Path) -> list[str]:
    changes = cell.changes()
    if cache := os.environ.get(CACHE_VARIABLE):
        changes["network_cache"] = cache
    options = [f"--preset={cell.preset}", f"--stages={','.join(cell.stages)}", f"--out={folder}"]
    options += [f"--set={name}={text}" for name, text in changes.items()]
    return [sys.executable, "-P", "-m", "neuroprofile", "run", *options]


def _results(folder: Path) -> list[Path]:
    tables = [
        path
        for path in sorted(folder.glob("tables/*.csv"))
        if path.stem in _SUMMARISED
        or (path.stem not in PER_IMAGE_TABLES and path.stat().st_size <= _SMALL_BYTES)
    ]
    return [folder / "manifest.json", *tables]


def _reason(log: str, scratch: str) -> str:
    """The command's own message, or else its last line. Pointers into the removed folder are dropped."""
    _, found, message = f"\n{log}".rpartition("\nneuroprofile: ")
    lines = [line for line in message.strip().splitlines() if not line.startswith(f"See {scratch}")]
    return "\n".join(lines if found else lines[-1:]) or "The run stopped without a message."
