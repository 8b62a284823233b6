"""Converts the records of an older manifest.json, of a run or of an audit, to the current form."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from neuroprofile.storage.files import read_json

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
        if "after" in record:  # as in version 2 of an audit
            continue
        inputs = record.get("inputs")
        was_up_to_date = isinstance(inputs, dict) and all(available.get(key) == inputs[key] for key in inputs)
        record["after"] = hash_before(name) if was_up_to_date else None


def convert_stages_of_release_0_1(folder: Path, records: Records) -> None:
    """Complete, in place, the record of each stage that release 0.1 ran. A manifest of any version may have such.

    That release kept a stage's warnings and its finished wording in a file of notes. It hashed only the files that
    the settings named.
    """
    for name, record in records.items():
        if f"notes/{name}.json" not in record["files"]:
            continue
        record["wording"] = f"notes/{name}"
        record["unhashed"] = ["train labels", "train pictures", "test labels", "test pictures"]
        try:
            record["warnings"] = list(read_json(folder / f"notes/{name}.json")["warnings"].values())
        except (OSError, ValueError, KeyError, TypeError):
            # Scoring needs no notes, and the report refuses damaged ones when it reads the wording.
            record["warnings"] = []
