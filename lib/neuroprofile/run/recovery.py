"""The way on for a folder whose manifest is damaged or gone."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from neuroprofile.files import digest, written_whole
from neuroprofile.run.manifest import MODEL_FILES, DamagedManifest, Kind, Manifest, kind_of_files, locked


def recover(folder: Path, kind: Kind, say: Callable[[str], None]) -> None:
    """Start a new manifest if the folder needs one and is ours. Its files then count for nothing, but its caches do."""
    with suppress(DamagedManifest):
        if Manifest(folder, kind).path.exists():
            return
    path = folder / "manifest.json"
    if kind_of_files(folder) != kind:
        return
    with locked(folder):
        kept = [_copy_aside(model) for name in MODEL_FILES[:-1] if (model := folder / name).is_file()]
        state = "damaged" if path.exists() else "missing"
        if path.exists():
            path.replace(folder / "manifest.damaged.json")
        Manifest(folder, kind).save()
    copies = "".join(f" A copy of its model is {copy}." for copy in kept)
    say(f"Warning: {path} was {state}, so the folder starts afresh, with what it has cached.{copies}")


def _copy_aside(model: Path) -> Path:
    """The next stage writes over it, and a folder of format version 1 has no other."""
    copy = model.parent / "networks" / f"recovered-{digest(model)[:12]}{model.suffix}"
    with written_whole(copy) as scratch:
        shutil.copyfile(model, scratch)
    return copy
