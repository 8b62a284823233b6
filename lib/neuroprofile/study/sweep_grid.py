"""A sweep's YAML file: the cells of its grid of settings, their names, and the table that describes them.

docs/sweeps.md describes the file.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from neuroprofile.audit.settings import Values, changed, separated
from neuroprofile.checks import needing, require_choice
from neuroprofile.models.opening import absolute_name
from neuroprofile.serving.sources import SOURCES
from neuroprofile.study.additions import ADDITIONS, addition_files
from neuroprofile.study.settings import LISTS, PLACES, Settings, preset_settings
from neuroprofile.study.stages import needs, select_stages, settings_taken
from neuroprofile.study.variability import setting_text

with needing("sweep"):
    import yaml

_YAML_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Cell:
    """One run. `name` follows from the settings and stages alone. `label` is its grid entry's name, if any."""

    name: str
    label: str | None
    preset: str
    stages: list[str]
    settings: Values
    trust: bool = False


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
    """The cells of a parsed file, which lies in the folder `base`."""
    if not isinstance(content, dict):
        raise ValueError("Expected a mapping with a grid, such as `grid: {seed: [1, 2]}`.")
    for key in content:
        require_choice("Each top-level key", key, ("preset", "stages", "settings", "grid"))
    preset = content.get("preset") or "paper"
    # The stages are part of a cell's name, so another default would rename the cells of stored sweeps.
    stages = select_stages(setting_text(content.get("stages") or "01-09"))
    for name in stages:
        for needed in needs(name):
            if needed not in stages:
                raise ValueError(f"{name} needs {needed}, since every cell starts afresh. Add it to stages.")
    shared, *others = _combinations(content.get("settings") or {})
    if others:
        raise ValueError("A setting has several values under settings. Move it to the grid.")

    grid = content.get("grid")
    entries = grid if isinstance(grid, list) and grid else [grid]
    cells: dict[str, Cell] = {}
    for entry in entries:
        for own in _combinations(entry):
            label = own.pop("name", None)
            written = shared | own
            settings = changed(preset_settings(preset), _anchored(written, base), Settings)
            name = _cell_name(settings, written, stages)
            if name in cells:
                raise ValueError(f"The cell {own} repeats an earlier one in all that these stages use.")
            cells[name] = Cell(name=name, label=label, preset=preset, stages=stages, settings=settings)
    return list(cells.values())


def _combinations(entry: Any) -> Iterator[Values]:
    """Every combination of a mapping's values. scikit-learn's `ParameterGrid` would sort the keys, and so the cells."""
    if not isinstance(entry, dict):
        raise ValueError("settings and each entry of grid must be a mapping, such as `grid: {seed: [1, 2]}`.")
    axes = []
    for name, value in entry.items():
        values = value if isinstance(value, list) else [value]
        if name in LISTS and not any(isinstance(one, list) for one in values):
            values = [value]  # the list is the setting's one value
        allowed = (str, list) if name in LISTS else str
        if not values or not all(isinstance(one, allowed) for one in values):
            raise ValueError(f"{name} cannot be {value!r}. Give it a value, or a list of values to try.")
        axes.append([None if one in _YAML_NULLS else one for one in values])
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
            anchored[name] = [base / Path(reference).expanduser() for reference in separated(value)]
    return anchored


def _cell_name(settings: Values, written: Values, stages: list[str]) -> str:
    """A name such as digits-cnn-seed0-HASH.

    The hash is of the stages, and of the settings that depart from the preset "paper", with paths as `written` in the
    file. So the name stays when a later version adds a setting, and when the file moves with its data.
    """
    paper = preset_settings("paper")
    departures = {
        name: Path(written[name]).as_posix() if name in SOURCES else settings[name]
        for name in _result_settings(stages)
        if settings[name] != paper[name]
    }
    departures |= {name: separated(written[name]) for name in ADDITIONS if name in departures}
    key = hashlib.sha256(json.dumps([departures, stages], sort_keys=True).encode()).hexdigest()
    data = "files" if settings["train"] else settings["data"]
    network = "model" if settings["model"] else settings["network"]
    return f"{data}-{network}-seed{settings['seed']}-{key[:10]}"


def _result_settings(stages: list[str]) -> list[str]:
    """The settings that can change what these stages compute."""
    taken = {name for stage in stages for name in settings_taken(stage)}
    without_effect = set(PLACES) - set(SOURCES)
    return [name for name in Settings.model_fields if name in taken - without_effect]


def describe_cells(cells: list[Cell]) -> pd.DataFrame:
    """A row per cell: cell, data, network, seed, then the other settings that vary, as text."""
    text = _settings_as_text(cells)
    rows = []
    varying = [name for name in text if text[name].nunique() > 1 and name not in ("data", "train", "seed")]
    for cell, shown in zip(cells, text.to_dict("records"), strict=True):
        # Runs with the same data and label are pooled, so a label has to show whatever else varies.
        stem = ["model"] if cell.settings["model"] else ["network", "width"]
        marks = "".join(f" {name}={shown[name]}" for name in varying if name not in stem)
        label = cell.label or "-".join(shown[name] for name in stem) + marks
        data = shown["train"] if cell.settings["train"] else shown["data"]
        rows.append({"cell": cell.name, "data": data, "network": label, "seed": shown["seed"]})
    return pd.DataFrame(rows).join(text[varying].rename(columns={"network": "architecture"}))


def shared_settings(cells: list[Cell]) -> dict[str, str]:
    """What all cells have in common and the paper preset does not."""
    text = _settings_as_text(cells)
    paper = preset_settings("paper")
    shared = [name for name in text if text[name].nunique() == 1]
    return {name: text[name][0] for name in shared if cells[0].settings[name] != paper[name]}


def _settings_as_text(cells: list[Cell]) -> pd.DataFrame:
    """A row for each cell and a column for each setting. Paths lose the folders that all of them have in common."""
    names = _result_settings(cells[0].stages)
    text = pd.DataFrame({name: [setting_text(cell.settings[name]) for cell in cells] for name in names})
    for name in set(names) & set(SOURCES):
        if paths := {each: Path(os.path.normpath(each)) for each in text[name] if Path(each).is_absolute()}:
            common = os.path.commonpath([path.parent for path in paths.values()])
            text[name] = text[name].replace(
                {given: path.relative_to(common).as_posix() for given, path in paths.items()}
            )
    if files := [file for cell in cells for file in addition_files(cell.settings).values()]:
        common = os.path.commonpath([file.parent for file in files]).removesuffix(os.sep) + os.sep
        for name in set(names) & set(ADDITIONS):
            text[name] = text[name].str.replace(f"(^|,){re.escape(common)}", r"\1", regex=True)
    return text
