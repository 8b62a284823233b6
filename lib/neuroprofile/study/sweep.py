"""`neuroprofile sweep`: the study once for each cell of a grid of settings, with the runs' tables joined."""

import io
import os
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from neuroprofile.audit.settings import Values, changed
from neuroprofile.checks import StageFailed, needing
from neuroprofile.models.opening import HUB_PREFIX
from neuroprofile.serving.sources import SOURCES
from neuroprofile.storage.files import write_json
from neuroprofile.storage.manifest import DamagedManifest, locked
from neuroprofile.storage.tables import read_table, write_table
from neuroprofile.study.additions import ADDITIONS, addition_files
from neuroprofile.study.folder import Run
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.settings import Settings
from neuroprofile.study.stages import PER_IMAGE_TABLES
from neuroprofile.study.sweep_grid import Cell, describe_cells, read_cells, shared_settings
from neuroprofile.study.variability import DONE, FORMAT, FORMAT_VERSION, read_shared_settings

with needing("sweep"):
    from neuroprofile.serving.cluster import spread
    from neuroprofile.study.runner import checked_inputs, model_change, run_study

# These tables of the cells are joined whole.
JOINED = ("passing", "detectors", "detectors_no_layers", "false_alarms", "wrong_or_right")
# The files of a cell that the sweep's tables are made from, and those that describe the cell. All are kept.
SUMMARISED = [f"tables/{name}.csv" for name in ("accuracy", "claims", "tests", *JOINED)]
DESCRIBING = ("manifest.json", "data/dataset.json")
CLAIM_COLUMNS = ["cell", "claim", "set", "statement", "ours", "verdict"]
DELTA_COLUMNS = ["cell", "set", "class", "class_name", "n_other", "cliffs_delta", "delta_low", "delta_high"]
SMALL_TABLE_BYTES = 200_000  # any other table of a cell is kept up to this size
_OWN_TABLES = [f"{name}.csv" for name in ("cells", "claims", "deltas", *JOINED)]
# Each of these limits the threads of one library.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


def run_sweep(file: Path, out: Path, *, scheduler: str | None, trust: bool = False) -> list[str]:
    """Run the grid in `file`, on this machine unless `scheduler` is given. Return the failed cells' names."""
    cells = [replace(cell, trust=trust) for cell in read_cells(file)]
    _require_ours(out)
    with locked(out):
        status = {cell.name: DONE if _has_finished(out, cell) else "pending" for cell in cells}
        to_run = [cell for cell in cells if status[cell.name] != DONE]
        if not scheduler:  # whose workers may have files that this machine lacks
            for cell in to_run:
                checked_inputs(cell.settings, trust=cell.trust)
        description = {"stages": cells[0].stages, "shared_settings": shared_settings(cells)}
        # A sweep that is killed must not leave an earlier one's tables beside its own description and cells.
        for name in _OWN_TABLES:
            (out / name).unlink(missing_ok=True)
        write_json(out / "sweep.json", {"format": FORMAT, "format_version": FORMAT_VERSION, **description})
        print(f"Cells: {len(cells) - len(to_run)} finished earlier, {len(to_run)} to run.", file=sys.stderr)
        try:
            with closing(spread(run_cell, to_run, scheduler)) as ended:
                for count, (cell, files) in enumerate(ended, 1):
                    if isinstance(files, BaseException):  # such as a worker's death or its full disk
                        files = {"error.txt": f"{type(files).__name__}: {files}\n".encode()}
                    kept = _keep(out, cell, files)
                    error = files.get("error.txt", b"").decode()
                    status[cell.name] = "failed" if error else DONE
                    outcome = f"failed: {error}See {kept}" if error else DONE
                    print(f"[{count}/{len(to_run)}] {cell.name}: {outcome}", file=sys.stderr)
        finally:  # an interrupted sweep still gets tables of what it has
            _write_tables(out, cells, status)
    print(f"Tables: {out}", file=sys.stderr)
    return [name for name in status if status[name] != DONE]


def run_cell(cell: Cell, threads: int, scratch: str) -> dict[str, bytes]:
    """Run a cell on a worker, in a temporary folder under `scratch`.

    Returns the contents of the files worth keeping, by their paths. An error.txt among them means that it failed.
    """
    cache = os.environ.get("NEUROPROFILE_NETWORK_CACHE")
    settings = changed(cell.settings, {"network_cache": cache} if cache else {}, Settings)
    limits = dict.fromkeys(_THREAD_VARIABLES, str(threads))
    log = io.StringIO()
    files = {}
    with TemporaryDirectory(prefix=f"neuroprofile-{cell.name}-", dir=scratch) as name:
        folder = Path(name)
        try:
            run_study(
                folder, cell.preset, settings, cell.stages, trust=cell.trust, log=log, environment=limits
            )
            tables = [path for path in folder.glob("tables/*.csv") if path.stem not in PER_IMAGE_TABLES]
            kept = [path for path in tables if path.stat().st_size <= SMALL_TABLE_BYTES]
            kept += filter(Path.exists, (folder / each for each in (*DESCRIBING, *SUMMARISED)))
        except (StageFailed, ValueError) as failure:
            message = str(failure).partition(f"\nSee {folder}")[0]  # that folder is about to go
            files["error.txt"] = f"{message}\n".encode()
            kept = list(folder.glob("notebooks/*.failed.ipynb"))
        files |= {path.relative_to(folder).as_posix(): path.read_bytes() for path in kept}
    return files | {"log.txt": log.getvalue().encode()}


def _require_ours(out: Path) -> None:
    """Refuse a folder in which a sweep would write over files that are not a sweep's."""
    if out.is_file():
        raise ValueError(f"{out} is a file. A sweep needs a folder.")
    if (out / "sweep.json").exists():
        read_shared_settings(out)  # which refuses another format
    elif not any(out.glob("cells/*/log.txt")):
        for name in ("cells", "failed", *_OWN_TABLES):
            if (out / name).exists():
                raise ValueError(
                    f"{out} is no sweep, and one would write over its {name}. Choose another --out."
                )


def _has_finished(out: Path, cell: Cell) -> bool:
    """Whether the cell's tables are here, from the same settings and the same contents of the user's files."""
    try:
        manifest = RunManifest(out / "cells" / cell.name)
    except DamagedManifest:
        return False
    for stage in cell.stages:
        if stage not in manifest.records or manifest.different_settings(stage, cell.settings):
            return False
    if not all(manifest.is_intact(table) for table in SUMMARISED if manifest.writer(table)):
        return False
    local = _without_absent_files(cell.settings)
    if any(manifest.different_sources(stage, local) for stage in cell.stages if stage != "variability"):
        return False
    is_from_hub = str(cell.settings["model"]).startswith(HUB_PREFIX)
    model = cell.settings["model"] if is_from_hub else local["model"]
    return not model_change(Run(manifest.folder, trust=cell.trust), cell.stages[0], model)


def _without_absent_files(settings: Values) -> Values:
    """With None for each setting whose file is not on this machine. Only the workers may have it."""
    local = dict(settings)
    for name in SOURCES:
        if settings[name] and not Path(settings[name]).exists():
            local[name] = None
    for name in ADDITIONS:
        if not all(file.exists() for file in addition_files({name: settings[name]}).values()):
            local[name] = None
    return local


def _keep(out: Path, cell: Cell, files: dict[str, bytes]) -> Path:
    """Store a cell's files, whole or not at all, in place of any earlier attempt. Return where."""
    scratch = out / ".work"
    target = out / ("failed" if "error.txt" in files else "cells") / cell.name
    for earlier in (scratch, out / "cells" / cell.name, out / "failed" / cell.name):
        shutil.rmtree(earlier, ignore_errors=True)
    for relative, content in files.items():
        (scratch / relative).parent.mkdir(parents=True, exist_ok=True)
        (scratch / relative).write_bytes(content)
    target.parent.mkdir(exist_ok=True)
    return scratch.rename(target)


def _write_tables(out: Path, cells: list[Cell], status: dict[str, str]) -> None:
    """Write the sweep's tables from those of its finished cells. cells.csv has a row for every cell."""
    finished = [out / "cells" / name for name in status if status[name] == DONE]
    write_table(out / "claims.csv", _joined(finished, "claims").reindex(columns=CLAIM_COLUMNS))
    write_table(out / "deltas.csv", _joined(finished, "tests").reindex(columns=DELTA_COLUMNS))
    for name in JOINED:
        table = _joined(finished, name)
        if not table.empty:
            write_table(out / f"{name}.csv", table)

    table = describe_cells(cells)
    position = table.columns.get_loc("seed") + 1
    table.insert(position, "status", list(status.values()))
    by_class = _joined(finished, "accuracy")
    for size, accuracy in (("n_train", "train_accuracy"), ("n_test", "test_accuracy")):
        rows = by_class.reindex(columns=["cell", size, accuracy])
        rows["right"] = (rows[size] * rows[accuracy]).round()
        sums = rows.groupby("cell").sum()
        table.insert(position, accuracy, table["cell"].map(dict(sums["right"] / sums[size])))
    write_table(out / "cells.csv", table)


def _joined(cell_folders: list[Path], name: str) -> pd.DataFrame:
    """The table of this name from each cell that has it, one below the other, with the column "cell"."""
    tables = {}
    for folder in cell_folders:
        path = folder / "tables" / f"{name}.csv"
        if path.is_file():
            tables[folder.name] = read_table(path)
    return pd.concat(tables, names=["cell"]).reset_index("cell") if tables else pd.DataFrame()
