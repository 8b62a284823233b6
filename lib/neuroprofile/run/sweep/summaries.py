"""The tables that join all cells of a sweep. They hold nothing that differs between identical sweeps."""

import math
from collections.abc import Mapping

import pandas as pd

from neuroprofile.csv_tables import write_table
from neuroprofile.run.sweep.folder import DONE, SweepFolder
from neuroprofile.run.sweep.grid import Cell
from neuroprofile.run.sweep.labels import describe_cells
from neuroprofile.run.sweep.worker import JOINED

_CLAIM_COLUMNS = ["claim", "set", "statement", "ours", "verdict"]
_DELTA_COLUMNS = ["set", "class", "class_name", "n_other", "cliffs_delta", "delta_low", "delta_high"]


def write_summaries(folder: SweepFolder, cells: list[Cell], status: Mapping[str, str]) -> None:
    done = [cell for cell in cells if status[cell.name] == DONE]
    for summary, source, columns in (
        ("claims", "claims", _CLAIM_COLUMNS),
        ("deltas", "tests", _DELTA_COLUMNS),
    ):
        table = _joined(folder, done, source).reindex(columns=["cell", *columns])
        write_table(folder.path / f"{summary}.csv", table)
    for name in JOINED:
        if (table := _joined(folder, done, name)).empty:
            (folder.path / f"{name}.csv").unlink(missing_ok=True)
        else:
            write_table(folder.path / f"{name}.csv", table)

    table = describe_cells(cells)
    accuracies = {cell.name: folder.table(cell, "accuracy") for cell in done}
    results = {
        f"{split}_accuracy": [_overall(accuracies.get(cell.name), split) for cell in cells]
        for split in ("test", "train")
    }
    first = ["cell", "data", "network", "seed"]
    front = table[first].assign(**results, status=[status[cell.name] for cell in cells])
    write_table(folder.path / "cells.csv", front.join(table.drop(columns=first)))
    folder.seal()


def _joined(folder: SweepFolder, cells: list[Cell], name: str) -> pd.DataFrame:
    parts = {cell.name: table for cell in cells if (table := folder.table(cell, name)) is not None}
    return pd.concat(parts, names=["cell"]).reset_index("cell") if parts else pd.DataFrame()


def _overall(by_class: pd.DataFrame | None, split: str) -> float:
    if by_class is None:
        return math.nan
    sizes = by_class[f"n_{split}"]
    return float((sizes * by_class[f"{split}_accuracy"]).round().sum() / sizes.sum())
