"""From a notebook's parameters cell, and the folder that it works in, to its settings."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from neuroprofile.run.manifest import Manifest, Record
from neuroprofile.run.settings import PRESETS, Settings, Values, changed, preset_sizes
from neuroprofile.run.stages import STAGES, settings_taken


class Request(NamedTuple):
    """`edits` has [before, after] for whatever the cell changed in the folder, so that it can be undone."""

    preset: str
    settings: Values
    edits: dict[str, list[Any]]


def request_of(stage: str, namespace: Mapping[str, Any], manifest: Manifest, *, batch: bool) -> Request:
    """A value in the cell counts. None leaves the folder's, as it was before this notebook's last edit."""
    injected, held = injected_names(namespace), manifest.settings | {"preset": manifest.preset}
    undone = {} if batch or stage not in manifest.records else _before_edits(manifest.records[stage], held)
    folder = held | undone

    given = {name: namespace[name] for name in settings_taken(stage) if namespace.get(name) is not None}
    untouched = [name for name, default in defaults_shown(stage).items() if given.get(name) == default]
    if injected:  # a papermill call changes only what it names
        given = {name: given[name] for name in given if name in injected or name not in untouched}
    preset = namespace.get("preset")
    sizes = preset_sizes(preset) if preset else {}
    settings = changed({name: folder[name] for name in manifest.settings} | sizes, given)
    now = settings | {"preset": preset or folder["preset"]}
    defaults = [name for name in untouched if name in given and name not in injected]
    reverted = [name for name in undone if name not in given and name not in sizes and name not in injected]
    for name in ("preset", *settings_taken(stage)):
        if name in (*defaults, *reverted) and now[name] != held[name]:
            print(f"The folder had {name} = {held[name]!r}. As the cell above stands, it is {now[name]!r}.")

    lasting = {*injected, *defaults, *(sizes if "preset" in injected else ())}
    edits = {name: [folder[name], now[name]] for name in now.keys() - lasting if now[name] != folder[name]}
    return Request(now["preset"], settings, edits)


def _before_edits(record: Record, folder: Values) -> Values:
    """What the folder had, where a notebook's edits still stand. A preset's size is that of today's preset."""
    edits = record.get("edits", {})
    before = {name: old for name, (old, new) in edits.items() if folder[name] == new}
    if before and "preset" not in before:
        then, now = preset_sizes(record["preset"]), preset_sizes(folder["preset"])
        before |= {name: now[name] for name in then if name in before and before[name] == then[name]}
    return before


def defaults_shown(stage: str) -> Values:
    """The settings that have a value in the cell. The others follow the preset or an earlier notebook."""
    order = list(STAGES)
    earlier = {name for each in order[: order.index(stage)] for name in settings_taken(each)}
    own = (name for name in settings_taken(stage) if name not in earlier and name not in PRESETS["quick"])
    return {name: value for name in own if (value := Settings.model_fields[name].default) is not None}


def injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """The names in the cell that papermill added. It only warns of those that the notebook does not have."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    return re.findall(r"(?m)^(\w+) = ", "".join(cells[-1:]))
