"""The settings `changes` and `detectors`, which name a researcher's own code as references: `file.py:name`.

This file handles the references without running any code. `extensions.py` opens them.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from neuroprofile.audit.settings import separated

ADDITIONS = ("changes", "detectors")


def absolute_references(value: Any) -> list[str] | None:
    """Checked references that mean the same in any working directory, or None if there are none."""
    if value is None:
        return None
    references = []
    for reference in separated(value):
        file, name = split_reference(reference)
        if file.suffix != ".py" or not name.isidentifier():
            raise ValueError("should be one or more file.py:name, separated by commas")
        references.append(f"{file.expanduser().absolute()}:{name}")
    return references or None


def split_reference(reference: str) -> tuple[Path, str]:
    """The file, and the name in it. The study's tables know the addition by that name."""
    file, _, name = reference.rpartition(":")
    return Path(file), name


def addition_files(settings: Mapping[str, Any]) -> dict[str, Path]:
    """The file of each addition in these settings, under a key such as "changes haze"."""
    files = {}
    for setting in ADDITIONS:
        for reference in settings.get(setting) or ():
            file, name = split_reference(reference)
            files[f"{setting} {name}"] = file
    return files


def without_folders(references: Iterable[str]) -> str:
    """References as a report shows them, without the folders of the machine that made it."""
    return ",".join(Path(reference).name for reference in references)
