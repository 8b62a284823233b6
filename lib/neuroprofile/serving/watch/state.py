"""Saving and restoring a watch exactly, as a JSON file."""

import json
import math
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from neuroprofile.storage.archives import require_readable
from neuroprofile.storage.files import PathLike, hash_of, read_json, write_text

FORMAT = "neuroprofile watch"
FORMAT_VERSION = 1


class Resumable:
    """A part of a watch that changes with the stream. `saved` names the attributes that do.

    Those names are the keys of the file, so a change to them needs a new format version.
    """

    saved: ClassVar[tuple[str, ...]]

    def state(self) -> Any:
        """The attributes as plain values for JSON."""
        return {name: _plain(getattr(self, name)) for name in self.saved}

    def restore(self, state: Any) -> None:
        """Put a `state` into a new object, whose attributes show which types the values had."""
        for name in self.saved:
            setattr(self, name, _like(getattr(self, name), state[name]))


def _plain(value: Any) -> Any:
    """An attribute in the types that JSON has."""
    if isinstance(value, Resumable):
        return value.state()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | deque):
        return [_plain(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None  # JSON has no NaN
    return value


def _like(new: Any, stored: Any) -> Any:
    """The `stored` value in the type of the attribute `new`."""
    if isinstance(new, Resumable):
        new.restore(stored)
        return new
    if isinstance(new, np.ndarray):
        return np.array(stored, new.dtype)
    if isinstance(new, deque):
        return deque(stored, new.maxlen)
    return stored


def write_state(path: PathLike, audit: str, settings: Mapping[str, Any], state: Any) -> None:
    """Write the file whole or not at all. `audit` identifies the audit, and `settings` are the watch's arguments."""
    content = {"audit": audit, "settings": settings, "state": state}
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, "checksum": hash_of(content), **content}
    write_text(path, json.dumps(document, allow_nan=False) + "\n")


def read_state(path: PathLike, audit: str, settings: Mapping[str, Any]) -> Any:
    """The state in a file of `write_state`, if that is whole and was written for this audit and these settings."""
    if not Path(path).is_file():
        raise ValueError(f"{path} does not exist. Leave out resume to start a new watch.")
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} is not a saved watch. Give a file that watch.save wrote.")
    require_readable(path, document.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    content = {name: document.get(name) for name in ("audit", "settings", "state")}
    if document.get("checksum") != hash_of(content):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    if document["audit"] != audit:
        raise ValueError(f"{path} is the watch of another audit. Load that audit, or start a new watch.")
    for name, value in document["settings"].items():
        if value != settings[name]:
            raise ValueError(
                f"{path} was saved with {name}={value!r}, not {settings[name]!r}. "
                "Give the same value, or start a new watch."
            )
    return document["state"]
