"""How the summaries describe cells: by data, network and the settings that vary, and never by a path."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from neuroprofile.run.settings import SOURCES, preset_settings
from neuroprofile.run.sweep.grid import Cell, result_settings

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
