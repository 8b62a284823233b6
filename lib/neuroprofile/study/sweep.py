"""YAML read as text, lists and mappings, leaving each setting to parse its own value."""

import hashlib
import io
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import yaml

from neuroprofile.checks import StageFailed, require_choice
from neuroprofile.files import digest, read_json, read_table, write_json, write_table
from neuroprofile.models.opening import absolute_name, model_file
from neuroprofile.runs.manifest import DamagedManifest, Manifest, locked
from neuroprofile.runs.settings import (
    LISTS,
    PLACES,
    SOURCES,
    Settings,
    Values,
    changed,
    preset_settings,
    require_known,
)
from neuroprofile.runs.stages import PER_IMAGE_TABLES, needs, select_stages, settings_taken
from neuroprofile.study.runner import run_study

_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"


class _TextLoader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(
                        f"{key.value} is given twice, again on line {key.start_mark.line + 1}"
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML's own guesses would read 010 as 8, and a class named "no" as false.
_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE, _NULL)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_plain_yaml(file: Path) -> Any:
    if not file.is_file():
        raise ValueError(f"{file} is not a file. Give the path of a sweep's YAML file.")
    try:
        with file.open("rb") as stream:
            return yaml.load(stream, _TextLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from error


_KEYS = ("preset", "stages", "settings", "grid")


@dataclass(frozen=True)
class Cell:
    """`name` follows from the settings and stages alone. `variant` is its grid entry's name, if any."""

    name: str
    variant: str | None
    preset: str
    stages: tuple[str, ...]
    settings: Values


def read_cells(file: Path) -> list[Cell]:
    """The cells in file order: entry by entry, and within one, the last list changing fastest."""
    content = read_plain_yaml(file)
    try:
        return _cells(content, file.absolute().parent)
    except ValueError as error:
        raise ValueError(f"In {file}: {error}") from error


def result_settings(stages: tuple[str, ...]) -> list[str]:
    """The settings that can change what these stages compute."""
    used = {name for stage in stages for name in settings_taken(stage)}
    return [
        name for name in Settings.model_fields if name in used and (name in SOURCES or name not in PLACES)
    ]


def _cells(content: Any, base: Path) -> list[Cell]:
    if not isinstance(content, dict):
        raise ValueError("Expected a mapping with a grid, such as `grid: {seed: [1, 2]}`.")
    for key in content:
        require_choice("Each top-level key", key, _KEYS)
    preset, stages = content.get("preset") or "paper", _stages(content.get("stages"))
    shared = _shared(content.get("settings") or {})
    cells: dict[str, Cell] = {}
    for variant, own in _combinations(content.get("grid")):
        written = shared | own
        settings = changed(preset_settings(preset), _anchored(written, base))
        if any("," in name for name in settings["classes"] or ()):  # the summaries join names with commas
            raise ValueError("A class name holds a comma, which separates names. Rename that class.")
        name = _cell_name(settings, written, stages)
        if name in cells:
            raise ValueError(
                f"The cell {json.dumps(own, ensure_ascii=False, default=str)} repeats an earlier one in every "
                "setting that the stages use. Remove it, or add the stage that it is meant for."
            )
        cells[name] = Cell(name, variant, preset, stages, settings)
    return list(cells.values())


def _stages(selection: Any) -> tuple[str, ...]:
    if selection is None:
        selection = "01-09"  # and no later stage, which would rename the cells of stored sweeps
    stages = select_stages(",".join(map(str, selection)) if isinstance(selection, list) else str(selection))
    for name in stages:
        if missing := [source for source in needs(name) if source not in stages]:
            raise ValueError(f"{name} needs {missing[0]}, since every cell starts afresh. Add it to stages.")
    return tuple(stages)


def _shared(settings: Any) -> dict[str, Any]:
    if not isinstance(settings, dict):
        raise ValueError("settings must be a mapping, such as `settings: {epochs: 3}`.")
    shared = {}
    for name, value in settings.items():
        shared[name], *others = _alternatives(name, value)
        if others:
            raise ValueError(f"{name} has several values under settings. Move it to the grid.")
    return shared


def _combinations(grid: Any) -> Iterator[tuple[str | None, dict[str, Any]]]:
    entries = grid if isinstance(grid, list) else [grid]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(
            "grid must be a mapping of settings or a list of them, such as `grid: {seed: [1, 2]}`."
        )
    for entry in entries:
        variant = entry.get("name")
        if variant is not None and not (isinstance(variant, str) and variant.strip()):
            raise ValueError(f"A grid entry's name must be one piece of text, not {variant!r}.")
        axes = {name: _alternatives(name, value) for name, value in entry.items() if name != "name"}
        for values in product(*axes.values()):
            yield variant, dict(zip(axes, values, strict=True))


def _alternatives(name: str, value: Any) -> list[Any]:
    require_known(name)
    takes_list = name in LISTS
    is_axis = isinstance(value, list) and (not takes_list or any(isinstance(item, list) for item in value))
    values = value if is_axis else [value]
    if not values:
        raise ValueError(f"{name} is an empty list. Give it a value or leave it out.")
    for one in values:
        parts = one if takes_list and isinstance(one, list) else [one]
        if any(isinstance(part, list | dict) for part in parts):
            raise ValueError(f"{name} cannot be {one!r}. Give it a value, or a list of values to try.")
    return values


def _anchored(written: dict[str, Any], base: Path) -> dict[str, Any]:
    """With relative paths taken from `base`, so that the file means the same from any directory."""
    return written | {
        name: absolute_name(str(value), base) if name == "model" else base / Path(str(value)).expanduser()
        for name, value in written.items()
        if name in PLACES and value not in (None, "", "none", "None")
    }


def _cell_name(settings: Values, written: dict[str, Any], stages: tuple[str, ...]) -> str:
    """Neither a setting that a later version adds nor moving the file with its data changes a name."""
    standard = preset_settings("paper")
    departures = {
        name: Path(str(written[name])).as_posix() if name in SOURCES else settings[name]
        for name in result_settings(stages)
        if settings[name] != standard[name]
    }
    key = hashlib.sha256(json.dumps([departures, stages], sort_keys=True).encode()).hexdigest()
    data = "files" if settings["train"] else settings["data"]
    network = "model" if settings["model"] else settings["network"]
    return f"{data}-{network}-seed{settings['seed']}-{key[:10]}"


_IN_OWN_COLUMNS = ("data", "train", "seed")
_IN_NETWORK_NAME = ("model", "network", "width", "activation", "batch_norm")


def describe_cells(cells: list[Cell]) -> pd.DataFrame:
    """A row per cell: cell, data, network, seed, then the other settings that vary, as text."""
    settings = _settings_as_text(cells)
    varying = [name for name in _varying(settings) if name not in _IN_OWN_COLUMNS]
    unnamed = settings[[cell.variant is None for cell in cells]]
    # Runs with one label are pooled later, so within a data set they should differ by seed alone.
    marks = {name for _, same_data in unnamed.groupby(["data", "train"]) for name in _varying(same_data)}
    suffixes = [name for name in varying if name in marks and name not in _IN_NETWORK_NAME]
    rows = [
        {
            "cell": cell.name,
            "data": shown["train" if cell.settings["train"] else "data"],
            "network": cell.variant
            or " ".join([_network_name(cell, shown["model"]), *(f"{n}={shown[n]}" for n in suffixes)]),
            "seed": cell.settings["seed"],
        }
        for cell, shown in zip(cells, settings.to_dict("records"), strict=True)
    ]
    return pd.DataFrame(rows).join(settings[varying].rename(columns={"network": "architecture"}))


def shared_settings(cells: list[Cell]) -> dict[str, str]:
    """What all cells have in common and the paper preset does not."""
    settings, standard = _settings_as_text(cells), preset_settings("paper")
    return {
        name: settings[name].iloc[0]
        for name in settings.columns.drop(_varying(settings))
        if cells[0].settings[name] != standard[name]
    }


def _settings_as_text(cells: list[Cell]) -> pd.DataFrame:
    columns = {}
    for name in result_settings(cells[0].stages):
        values = [cell.settings[name] for cell in cells]
        if name in SOURCES and (paths := [path for path in values if path and Path(path).is_absolute()]):
            # Only as much of each path as tells the files apart.
            common = os.path.commonpath([Path(os.path.normpath(path)).parent for path in paths])
            values = [
                Path(os.path.relpath(each, common)).as_posix() if each in paths else each for each in values
            ]
        columns[name] = [setting_text(value) for value in values]
    return pd.DataFrame(columns)


def setting_text(value: Any) -> str:
    """As `--set` takes it."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _varying(settings: pd.DataFrame) -> list[str]:
    return [name for name in settings.columns if settings[name].nunique() > 1]


def _network_name(cell: Cell, model_name: str) -> str:
    settings = cell.settings
    if settings["model"]:
        return model_name
    parts = [settings["network"], str(settings["width"])]
    parts += [settings["activation"]] * (settings["activation"] != "relu") + ["bn"] * settings["batch_norm"]
    return "-".join(parts)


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


FORMAT, FORMAT_VERSION = "neuroprofile sweep", 1
SUMMARIES = ("cells", "claims", "deltas", *JOINED)
DONE, FAILED, PENDING = "done", "failed", "pending"


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._marker = path, path / "sweep.json"

    def description(self) -> dict[str, Any]:
        if not self._marker.is_file():
            raise ValueError(f"There is no sweep in {self.path}. Make one with: neuroprofile sweep FILE.yml")
        try:
            stored = read_json(self._marker)
        except ValueError as error:
            raise ValueError(f"{error} Delete it, and repeat the sweep's command.") from error
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(
                f"{self._marker} was not written by a neuroprofile sweep. Choose another folder."
            )
        damaged = ValueError(f"{self._marker} is damaged. Delete it, and repeat the sweep's command.")
        if not isinstance(stored.get("format_version"), int):
            raise damaged
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {stored['format_version']}, and this neuroprofile reads up to "
                f"{FORMAT_VERSION}. Upgrade neuroprofile."
            )
        if not isinstance(stored.get("shared_settings"), dict):
            raise damaged
        return stored

    def describe(self, description: dict[str, Any]) -> None:
        write_json(self._marker, {"format": FORMAT, "format_version": FORMAT_VERSION, **description})

    def seal(self) -> None:
        """Note the hash of each joined table."""
        tables = [path for name in SUMMARIES if (path := self.path / f"{name}.csv").is_file()]
        write_json(self._marker, self.description() | {"files": {path.name: digest(path) for path in tables}})

    def summary(self, name: str) -> Path | None:
        """A joined table, if the sweep has it. Sweeps that lack "files" are taken as they are."""
        path, hashes = self.path / f"{name}.csv", self.description().get("files")
        found = digest(path) if path.is_file() else None
        if isinstance(hashes, dict) and hashes.get(path.name) != found:
            raise ValueError(
                f"{path} is missing, or not the file that the sweep wrote. Repeat the sweep's command."
            )
        return path if found else None

    def require_ours(self) -> None:
        """Refuse a folder in which a sweep would write over someone else's files."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file. A sweep needs a folder.")
        entries = ("cells", "failed", *(f"{name}.csv" for name in SUMMARIES))
        if self._marker.exists():
            self.description()
        elif any(self.path.glob("cells/*/log.txt")):
            return  # only the marker is lost
        elif taken := [name for name in entries if (self.path / name).exists()]:
            raise ValueError(
                f"{self.path} is not a sweep's folder, and a sweep would write over its {taken[0]}. "
                "Choose another --out."
            )

    def has_finished(self, cell: Cell) -> bool:
        """Whether the cell's results are here, from the same settings and the same contents of users' files."""
        try:
            manifest = Manifest(self._results(cell))
        except DamagedManifest:
            return False
        tables = (f"tables/{name}.csv" for name in SUMMARISED)
        if not all(manifest.is_unaltered(table) for table in tables if manifest.writer(table)):
            return False
        # A file that only the workers have cannot be compared.
        here = cell.settings | {n: None for n in SOURCES if not Path(cell.settings[n] or ".").exists()}
        return all(
            name in manifest.records and not manifest.different_settings(name, cell.settings)
            for name in cell.stages
        ) and not manifest.different_sources(cell.stages[0], here)

    def keep(self, cell: Cell, outcome: Outcome) -> Path:
        """Store what came back, whole or not at all, in place of any earlier attempt. Return where."""
        results, failure, scratch = self._results(cell), self.path / "failed" / cell.name, self.path / ".work"
        shutil.rmtree(scratch, ignore_errors=True)
        files = outcome.files | ({"error.txt": f"{outcome.error}\n".encode()} if outcome.error else {})
        for relative, content in files.items():
            (scratch / "new" / relative).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "new" / relative).write_bytes(content)
        for earlier in (results, failure):
            if earlier.exists():
                earlier.rename(scratch / earlier.parent.name)
        target = failure if outcome.error else results
        target.parent.mkdir(exist_ok=True)
        (scratch / "new").rename(target)
        shutil.rmtree(scratch)
        return target

    def table(self, cell: Cell, name: str) -> pd.DataFrame | None:
        path = self._results(cell) / "tables" / f"{name}.csv"
        return read_table(path) if path.is_file() else None

    def _results(self, cell: Cell) -> Path:
        return self.path / "cells" / cell.name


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
        from neuroprofile.study.cluster import outcomes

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
