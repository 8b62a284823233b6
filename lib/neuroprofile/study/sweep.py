"""`neuroprofile sweep`: the study once for each cell of a grid of settings, with the runs' tables joined."""

import hashlib
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from neuroprofile.audit.settings import Values, changed
from neuroprofile.checks import StageFailed, needing, require_choice
from neuroprofile.models.opening import HUB_PREFIX, absolute_name
from neuroprofile.serving.sources import SOURCES, source_files
from neuroprofile.storage.files import write_json
from neuroprofile.storage.manifest import DamagedManifest, locked
from neuroprofile.storage.tables import read_table, write_table
from neuroprofile.study.additions import ADDITIONS, addition_files, listed_references
from neuroprofile.study.folder import Run
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.settings import LISTS, PLACES, Settings, preset_settings
from neuroprofile.study.stages import PER_IMAGE_TABLES, needs, select_stages, settings_taken
from neuroprofile.study.variability import DONE, FORMAT, FORMAT_VERSION, read_shared_settings, setting_text

with needing("sweep"):
    import yaml

    from neuroprofile.serving.cluster import spread
    from neuroprofile.study.runner import model_change, run_study

JOINED = ("passing", "detectors", "detectors_no_layers", "false_alarms", "wrong_or_right")
SUMMARISED = [f"tables/{name}.csv" for name in ("accuracy", "claims", "tests", *JOINED)]
DESCRIBING = ("manifest.json", "data/dataset.json")
CLAIM_COLUMNS = ["cell", "claim", "set", "statement", "ours", "verdict"]
DELTA_COLUMNS = ["cell", "set", "class", "class_name", "n_other", "cliffs_delta", "delta_low", "delta_high"]
SMALL_TABLE_BYTES = 200_000


@dataclass(frozen=True)
class Cell:
    """One run. `name` follows from the settings and stages alone. `label` is its grid entry's name, if any."""

    name: str
    label: str | None
    preset: str
    stages: list[str]
    settings: Values
    trust: bool = False


def run_sweep(file: Path, out: Path, *, scheduler: str | None, trust: bool = False) -> list[str]:
    """Run the grid in `file`, on this machine unless `scheduler` is given. Return the failed cells' names."""
    cells = [replace(cell, trust=trust) for cell in read_cells(file)]
    _require_ours(out)
    with locked(out):
        status = {cell.name: DONE if _has_finished(out, cell) else "pending" for cell in cells}
        to_run = [cell for cell in cells if status[cell.name] != DONE]
        for cell in [] if scheduler else to_run:
            source_files(cell.settings)  # refuses a missing file before any work
            if addition_files(cell.settings):
                from neuroprofile.study.extensions import require_additions

                require_additions(cell.settings, trust=trust)
        description = {"stages": cells[0].stages, "shared_settings": shared_settings(cells)}
        # A sweep that is killed must not leave an earlier one's tables beside its own description and cells.
        for name in ("cells", "claims", "deltas", *JOINED):
            (out / f"{name}.csv").unlink(missing_ok=True)
        write_json(out / "sweep.json", {"format": FORMAT, "format_version": FORMAT_VERSION, **description})
        print(f"Cells: {len(cells) - len(to_run)} finished earlier, {len(to_run)} to run.", file=sys.stderr)
        try:
            with closing(spread(run_cell, to_run, scheduler)) as ended:
                for count, (cell, files) in enumerate(ended, 1):
                    if isinstance(files, BaseException):  # such as a worker's death or its full disk
                        files = {"error.txt": f"{type(files).__name__}: {files}\n".encode()}
                    kept, error = _keep(out, cell, files), files.get("error.txt", b"").decode()
                    status[cell.name] = "failed" if error else DONE
                    outcome = f"failed: {error}See {kept}" if error else DONE
                    print(f"[{count}/{len(to_run)}] {cell.name}: {outcome}", file=sys.stderr)
        finally:  # an interrupted sweep still gets tables of what it has
            _write_tables(out, cells, status)
    print(f"Tables: {out}", file=sys.stderr)
    return [name for name in status if status[name] != DONE]


def run_cell(cell: Cell, threads: int, scratch: str) -> dict[str, bytes]:
    """Run in a temporary folder, and return the files worth keeping. `error.txt` among them means failure."""
    cache, log = os.environ.get("NEUROPROFILE_NETWORK_CACHE"), io.StringIO()
    settings = changed(cell.settings, {"network_cache": cache} if cache else {}, Settings)
    variables = [f"{pool}_NUM_THREADS" for pool in ("OMP", "OPENBLAS", "MKL", "NUMBA")]
    limits = dict.fromkeys([*variables, "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], str(threads))
    with TemporaryDirectory(prefix=f"neuroprofile-{cell.name}-", dir=scratch) as name:
        folder, files = Path(name), {}
        try:
            run_study(
                folder, cell.preset, settings, cell.stages, trust=cell.trust, log=log, environment=limits
            )
            tables = [path for path in folder.glob("tables/*.csv") if path.stem not in PER_IMAGE_TABLES]
            kept = [path for path in tables if path.stat().st_size <= SMALL_TABLE_BYTES]
            kept += filter(Path.exists, (folder / each for each in (*DESCRIBING, *SUMMARISED)))
        except (StageFailed, ValueError) as failure:
            message = str(failure).partition(f"\nSee {folder}")[0]  # that folder is about to go
            files["error.txt"], kept = f"{message}\n".encode(), list(folder.glob("notebooks/*.failed.ipynb"))
        files |= {path.relative_to(folder).as_posix(): path.read_bytes() for path in kept}
    return files | {"log.txt": log.getvalue().encode()}


class _TextLoader(yaml.BaseLoader):
    """Leaves values as text for the settings to parse: YAML would read 010 as 8, and a class "no" as false."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise ValueError(f"A key is given twice in the mapping on line {node.start_mark.line + 1}.")
        return mapping


def read_cells(file: Path) -> list[Cell]:
    """The cells in file order: entry by entry, and within one, the last list changing fastest."""
    try:
        return _cells(yaml.load(file.read_bytes(), _TextLoader), file.absolute().parent)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"{file} cannot be read as a sweep's YAML file: {error}") from error
    except ValueError as error:
        raise ValueError(f"In {file}: {error}") from error


def _cells(content: Any, base: Path) -> list[Cell]:
    if not isinstance(content, dict):
        raise ValueError("Expected a mapping with a grid, such as `grid: {seed: [1, 2]}`.")
    for key in content:
        require_choice("Each top-level key", key, ("preset", "stages", "settings", "grid"))
    preset, grid = content.get("preset") or "paper", content.get("grid")
    # A later last stage by default would rename the cells of stored sweeps.
    stages = select_stages(setting_text(content.get("stages") or "01-09"))
    if missing := [f"{name} needs {each}" for name in stages for each in needs(name) if each not in stages]:
        raise ValueError(f"{missing[0]}, since every cell starts afresh. Add it to stages.")
    shared, *others = _combinations(content.get("settings") or {})
    if others:
        raise ValueError("A setting has several values under settings. Move it to the grid.")
    cells: dict[str, Cell] = {}
    for entry in grid if isinstance(grid, list) and grid else [grid]:
        for own in _combinations(entry):
            label, written = own.pop("name", None), shared | own
            settings = changed(preset_settings(preset), _anchored(written, base), Settings)
            if (name := _cell_name(settings, written, stages)) in cells:
                raise ValueError(f"The cell {own} repeats an earlier one in all that these stages use.")
            cells[name] = Cell(name, label, preset, stages, settings)
    return list(cells.values())


def _combinations(entry: Any) -> Iterator[Values]:
    """The product of a mapping's lists. `ParameterGrid` would sort the keys, and so reorder the cells."""
    if not isinstance(entry, dict):
        raise ValueError("settings and each entry of grid must be a mapping, such as `grid: {seed: [1, 2]}`.")
    axes = []
    for name, value in entry.items():
        is_axis = isinstance(value, list) and (name not in LISTS or any(isinstance(v, list) for v in value))
        values = value if is_axis else [value]
        if not values or not all(isinstance(one, (str, list) if name in LISTS else str) for one in values):
            raise ValueError(f"{name} cannot be {value!r}. Give it a value, or a list of values to try.")
        axes.append([None if one in ("", "~", "null", "Null", "NULL") else one for one in values])
    return (dict(zip(entry, values, strict=True)) for values in product(*axes))


def _anchored(written: Values, base: Path) -> Values:
    """With relative paths taken from `base`, so that the file means the same from any directory."""
    anchored = dict(written)
    for name, value in written.items():
        if value in (None, "none", "None"):
            continue
        if name == "model":
            anchored[name] = absolute_name(value, base)
        elif name in PLACES:
            anchored[name] = base / Path(value).expanduser()
        elif name in ADDITIONS:
            anchored[name] = [base / Path(reference).expanduser() for reference in listed_references(value)]
    return anchored


def _cell_name(settings: Values, written: Values, stages: list[str]) -> str:
    """Neither a setting that a later version adds nor moving the file with its data changes a name."""
    paper = preset_settings("paper")
    departures = {
        name: Path(written[name]).as_posix() if name in SOURCES else settings[name]
        for name in _result_settings(stages)
        if settings[name] != paper[name]
    }
    departures |= {name: listed_references(written[name]) for name in ADDITIONS if name in departures}
    key = hashlib.sha256(json.dumps([departures, stages], sort_keys=True).encode()).hexdigest()
    data = "files" if settings["train"] else settings["data"]
    return f"{data}-{'model' if settings['model'] else settings['network']}-seed{settings['seed']}-{key[:10]}"


def _result_settings(stages: list[str]) -> list[str]:
    """The settings that can change what these stages compute."""
    used = {name for stage in stages for name in settings_taken(stage)} - (set(PLACES) - set(SOURCES))
    return [name for name in Settings.model_fields if name in used]


def describe_cells(cells: list[Cell]) -> pd.DataFrame:
    """A row per cell: cell, data, network, seed, then the other settings that vary, as text."""
    text, rows = _settings_as_text(cells), []
    varying = [name for name in text if text[name].nunique() > 1 and name not in ("data", "train", "seed")]
    for cell, shown in zip(cells, text.to_dict("records"), strict=True):
        # Runs with the same data and label are pooled, so a label has to show whatever else varies.
        stem = ["model"] if cell.settings["model"] else ["network", "width"]
        marks = "".join(f" {name}={shown[name]}" for name in varying if name not in stem)
        label = cell.label or "-".join(shown[name] for name in stem) + marks
        rows.append((cell.name, shown["train" if cell.settings["train"] else "data"], label, shown["seed"]))
    table = pd.DataFrame(rows, columns=["cell", "data", "network", "seed"])
    return table.join(text[varying].rename(columns={"network": "architecture"}))


def shared_settings(cells: list[Cell]) -> dict[str, str]:
    """What all cells have in common and the paper preset does not."""
    text, paper = _settings_as_text(cells), preset_settings("paper")
    return {n: text[n][0] for n in text if text[n].nunique() == 1 and cells[0].settings[n] != paper[n]}


def _settings_as_text(cells: list[Cell]) -> pd.DataFrame:
    names = _result_settings(cells[0].stages)
    text = pd.DataFrame({name: [setting_text(cell.settings[name]) for cell in cells] for name in names})
    for name in set(names) & set(SOURCES):  # only as much of each path as tells the files apart
        if paths := {each: Path(os.path.normpath(each)) for each in text[name] if Path(each).is_absolute()}:
            common = os.path.commonpath([path.parent for path in paths.values()])
            text[name] = text[name].replace({p: paths[p].relative_to(common).as_posix() for p in paths})
    if files := [file for cell in cells for file in addition_files(cell.settings).values()]:
        common = os.path.commonpath([file.parent for file in files]).removesuffix(os.sep) + os.sep
        for name in set(names) & set(ADDITIONS):
            text[name] = text[name].str.replace(f"(^|,){re.escape(common)}", r"\1", regex=True)
    return text


def _require_ours(out: Path) -> None:
    if out.is_file():
        raise ValueError(f"{out} is a file. A sweep needs a folder.")
    ours = ["cells", "failed", *(f"{name}.csv" for name in ("cells", "claims", "deltas", *JOINED))]
    if (out / "sweep.json").exists():
        read_shared_settings(out)
    elif (taken := [name for name in ours if (out / name).exists()]) and not any(out.glob("cells/*/log.txt")):
        raise ValueError(f"{out} is no sweep, and one would write over its {taken[0]}. Choose another --out.")


def _has_finished(out: Path, cell: Cell) -> bool:
    """Whether the cell's tables are here, from the same settings and the same contents of the user's files."""
    try:
        manifest = RunManifest(out / "cells" / cell.name)
    except DamagedManifest:
        return False
    tables = [file for record in manifest.records.values() for file in record["files"] if file in SUMMARISED]
    # A file that only the workers have cannot be compared.
    here = cell.settings | {name: None for name in SOURCES if not Path(cell.settings[name] or ".").exists()}
    for name in ADDITIONS:
        if not all(file.exists() for file in addition_files({name: here[name]}).values()):
            here[name] = None
    is_here = here["model"] or str(cell.settings["model"]).startswith(HUB_PREFIX)
    model = cell.settings["model"] if is_here else None
    return (
        all(n in manifest.records and not manifest.different_settings(n, cell.settings) for n in cell.stages)
        and all(map(manifest.is_intact, tables))
        and not any(
            manifest.different_sources(stage, here) for stage in cell.stages if stage != "variability"
        )
        and not model_change(Run(manifest.folder, trust=cell.trust), cell.stages[0], model)
    )


def _keep(out: Path, cell: Cell, files: dict[str, bytes]) -> Path:
    """Store a cell's files, whole or not at all, in place of any earlier attempt. Return where."""
    scratch, target = out / ".work", out / ("failed" if "error.txt" in files else "cells") / cell.name
    for earlier in (scratch, out / "cells" / cell.name, out / "failed" / cell.name):
        shutil.rmtree(earlier, ignore_errors=True)
    for relative, content in files.items():
        (scratch / relative).parent.mkdir(parents=True, exist_ok=True)
        (scratch / relative).write_bytes(content)
    target.parent.mkdir(exist_ok=True)
    return scratch.rename(target)


def _write_tables(out: Path, cells: list[Cell], status: dict[str, str]) -> None:
    def joined(name: str) -> pd.DataFrame:
        paths = {n: out / "cells" / n / "tables" / f"{name}.csv" for n in status if status[n] == DONE}
        parts = {cell: read_table(path) for cell, path in paths.items() if path.is_file()}
        return pd.concat(parts, names=["cell"]).reset_index("cell") if parts else pd.DataFrame()

    write_table(out / "claims.csv", joined("claims").reindex(columns=CLAIM_COLUMNS))
    write_table(out / "deltas.csv", joined("tests").reindex(columns=DELTA_COLUMNS))
    for name in JOINED:
        table = joined(name)
        if not table.empty:
            write_table(out / f"{name}.csv", table)
    table, accuracies = describe_cells(cells), joined("accuracy")
    table.insert(4, "status", list(status.values()))
    for size, accuracy in (("n_train", "train_accuracy"), ("n_test", "test_accuracy")):
        rows = accuracies.reindex(columns=["cell", size, accuracy])
        sums = rows.assign(right=(rows[size] * rows[accuracy]).round()).groupby("cell").sum()
        table.insert(4, accuracy, table["cell"].map(dict(sums["right"] / sums[size])))
    write_table(out / "cells.csv", table)
