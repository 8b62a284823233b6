"""`neuroprofile sweep`: run the cells that a folder lacks, then join the results of all."""

import sys
from collections.abc import Generator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from neuroprofile.models.names import model_file
from neuroprofile.run.manifest import locked
from neuroprofile.run.settings import SOURCES
from neuroprofile.run.sweep.folder import DONE, FAILED, PENDING, SweepFolder
from neuroprofile.run.sweep.grid import Cell, read_cells
from neuroprofile.run.sweep.labels import shared_settings
from neuroprofile.run.sweep.summaries import write_summaries
from neuroprofile.run.sweep.worker import Outcome


def run_sweep(file: Path, out: Path, *, scheduler: str | None) -> list[str]:
    """Run the grid in `file`, on this machine unless `scheduler` is given. Return the failed cells' names."""
    cells = read_cells(file)
    if find_spec("distributed") is None:
        raise ValueError("A sweep needs Dask. Install the sweep extra, or: pip install distributed")
    folder = SweepFolder(out)
    folder.require_ours()
    with locked(out):
        status = {cell.name: DONE if folder.has_finished(cell) else PENDING for cell in cells}
        to_run = [cell for cell in cells if status[cell.name] == PENDING]
        if not scheduler:
            _require_files(to_run)
        folder.describe({"stages": cells[0].stages, "shared_settings": shared_settings(cells)})
        _say(f"Cells: {len(cells) - len(to_run)} finished earlier, {len(to_run)} to run.")
        try:
            with closing(_outcomes(to_run, scheduler)) as ended:
                for count, (cell, outcome) in enumerate(ended, 1):
                    kept_in = folder.keep(cell, outcome)
                    status[cell.name] = FAILED if outcome.error else DONE
                    _say(f"[{count}/{len(to_run)}] {_progress(cell, outcome, kept_in)}")
        finally:  # an interrupted sweep still gets tables of what it has
            write_summaries(folder, cells, status)
    _say(f"Tables: {out}")
    return [name for name, state in status.items() if state == FAILED]


def _outcomes(cells: list[Cell], scheduler: str | None) -> Generator[tuple[Cell, Outcome], None, None]:
    if cells:
        from neuroprofile.run.sweep.cluster import outcomes  # here, since Dask is optional

        yield from outcomes(cells, scheduler)


def _require_files(cells: list[Cell]) -> None:
    for cell in cells:
        for name in SOURCES:
            file = cell.settings[name] and model_file(cell.settings[name])
            if file and not file.exists():
                raise ValueError(
                    f"{cell.settings[name]} does not exist. Check the path given for {name}: a relative one "
                    "starts from the sweep file's folder."
                )


def _progress(cell: Cell, outcome: Outcome, kept_in: Path) -> str:
    title = f"{cell.name} ({cell.variant})" if cell.variant else cell.name
    if outcome.error:
        return f"{title}: failed: {outcome.error}\nSee {kept_in}"
    return f"{title}: done in {outcome.seconds:.0f} s"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
