"""A sweep's file, checked and expanded into cells."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from neuroprofile.checks import require_choice
from neuroprofile.models.names import absolute_name
from neuroprofile.run.settings import (
    LISTS,
    PLACES,
    SOURCES,
    Settings,
    Values,
    changed,
    preset_settings,
    require_known,
)
from neuroprofile.run.stages import needs, select_stages, settings_taken
from neuroprofile.run.sweep.plain_yaml import read_plain_yaml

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
        name = _name(settings, written, stages)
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


def _name(settings: Values, written: dict[str, Any], stages: tuple[str, ...]) -> str:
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
