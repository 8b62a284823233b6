"""Converts the records of an older manifest.json, of a run or of an audit, to the current form."""

from collections.abc import Callable
from typing import Any

Records = dict[str, dict[str, Any]]


def convert_records(records: Records, hash_before: Callable[[str], str]) -> None:
    """Give each record its "after", in place: `hash_before(name)` if it was up to date, and otherwise None.

    An older record lists the hashes of its "inputs". In version 1 of a run those are whole stages. In later
    versions they are files and settings.
    """
    available: dict[str, Any] = {}
    for name, record in records.items():
        available |= record["files"]
        available[name] = record.get("result")
        available[f"settings of {name}"] = record["settings"]
    for name, record in records.items():
        inputs = record.get("inputs")
        was_up_to_date = isinstance(inputs, dict) and all(available.get(key) == inputs[key] for key in inputs)
        record["after"] = hash_before(name) if was_up_to_date else None


def is_from_version_1(records: Records, name: str) -> bool:
    """Whether release 0.1 ran this stage. It kept the stage's warnings and captions in a file of notes."""
    return f"notes/{name}.json" in records.get(name, {}).get("files", ())
