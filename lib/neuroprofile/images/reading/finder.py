"""Finding the picture file that a row of a listing names."""

# A Path for each of 50,000 rows would take seconds.
# ruff: noqa: PTH113, PTH118
import os
from collections import defaultdict
from functools import cache
from itertools import islice
from pathlib import Path

from neuroprofile.display import listed
from neuroprofile.images.reading.pictures import is_picture


class Finder:
    """Finds pictures under `folder`, despite backslashes, a missing extension or another letter case.

    Each part of a path is taken as written if it exists. Only otherwise, and only with `ignore_case`, may it
    stand for an entry in another letter case. A name that fits several entries is refused.
    """

    def __init__(self, folder: Path, *, ignore_case: bool = True) -> None:
        self.folder = folder
        self._ignore_case = ignore_case
        self._entries = cache(self._list)

    def find(self, name: str, within: str = "") -> str | None:
        """The file's path from `folder`, or None. `within` is a subfolder, with its closing slash."""
        name = os.path.join(within, name.replace("\\", "/"))
        if is_picture(name) and os.path.isfile(os.path.join(self.folder, name)):
            return name.removeprefix("./")
        *folders, file_name = name.lstrip("/").split("/")
        parent = "/" if name.startswith("/") else ""
        for part in folders:
            parent += self._entry(parent, f"{part}/", name) or f"{part}/"
        file = self._entry(parent, file_name, name)
        return (parent + file).removeprefix("./") if file else None

    def places(self, names: list[str]) -> list[str]:
        """Where some of these lie: here (""), or else in folders directly below, such as "images/"."""
        groups = [entries for key, entries in self._entries("").items() if key.endswith("/")]
        subfolders = [entry for entries in groups for entry in entries]
        names = [name for name in names if name]
        if any(self.find(name) for name in names):
            return [""]
        return [place for place in subfolders if any(self.find(name, place) for name in names)]

    def names_a_picture(self, text: str) -> bool:
        """Whether a text has a picture's suffix, or else stands for a picture here or in a folder directly below."""
        return is_picture(text) or bool(self.places([text]))

    def _entry(self, parent: str, written: str, whole_name: str) -> str | None:
        """The one entry of `parent` that `written` stands for."""
        similar = self._entries(parent).get(written.lower(), [])
        fitting = [entry for entry in similar if written in (entry, _stem(entry))]
        if not fitting and self._ignore_case:
            fitting = similar
        if len(fitting) > 1:
            raise ValueError(
                f"{whole_name} may be {listed(fitting)} in {self.folder / parent}. List the full file name, "
                "with its extension and exact letter case."
            )
        return fitting[0] if fitting else None

    def _list(self, parent: str) -> dict[str, list[str]]:
        """Subfolders (with a closing slash) and pictures by their name in lower case, and pictures by stem too."""
        entries = defaultdict(list)
        for _, folders, files in islice(os.walk(self.folder / parent), 1):
            for name in sorted(folders):
                if not name.startswith("."):
                    entries[f"{name.lower()}/"].append(f"{name}/")
            for name in filter(is_picture, sorted(files)):
                entries[name.lower()].append(name)
                entries[_stem(name).lower()].append(name)
        return dict(entries)


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
