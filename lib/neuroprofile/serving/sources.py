"""The user's own files that a result folder was made from: finding, hashing and protecting them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from neuroprofile.images.reading.label_files import labels_beside
from neuroprofile.images.reading.listing import listed_files
from neuroprofile.images.reading.loading import is_listing
from neuroprofile.images.reading.pictures import is_picture
from neuroprofile.models.opening import model_file
from neuroprofile.storage.files import digest, hash_of
from neuroprofile.storage.manifest import belongs_to, made_by

# Settings that name a user's files. A stage depends on what is in them, not on where they are.
SOURCES = ("model", "train", "test")


def require_spare(flag: str, output: Path | None, inputs: Iterable[Path], folder: Path | None = None) -> None:
    """`output` may be none of the inputs, and no file of a run or an audit, such as the one to come in `folder`."""
    if output is None:
        return
    if output.is_dir():
        raise ValueError(f"{output} is a folder. Name a file to write.")
    for given in map(Path.expanduser, inputs):
        may_be_it = given.is_file() and output.exists()
        files: Any = filter(None, [given, labels_beside(given)]) if may_be_it else []
        among_pictures = is_picture(output) and output.resolve().is_relative_to(given.resolve())
        if output.exists() and is_picture(output) and is_listing(given):
            root, names, _ = listed_files(given)
            files = (root / name for name in names)
        if among_pictures or any(map(output.samefile, files)):
            raise ValueError(f"{flag} {output} would write over the input {given}. Choose another file.")
    for parent in filter(None, [folder, *filter(made_by, output.resolve().parents)]):
        if belongs_to(parent, output):
            raise ValueError(f"{flag} {output} is among the files of {parent}. Choose another file.")


def source_files(settings: dict[str, Any], names: Iterable[str] = SOURCES) -> dict[str, Path]:
    """The user's files and folders that these settings name. A model from a repository has none."""
    paths = {}
    for name in filter(settings.get, names):
        if path := model_file(settings[name]) if name == "model" else Path(settings[name]):
            if not path.exists():
                raise ValueError(f"{path} does not exist. Check the path given for {name}.")
            paths[name] = path
    return paths


def source_hashes(settings: dict[str, Any]) -> dict[str, str]:
    """Of the files outside the folder that a stage with these settings reads."""
    paths = source_files(settings)
    further = {"model": ""} if settings.get("model") else {}  # a repository is known by its identity alone
    for name, path in list(paths.items()):
        if name != "model" and path.is_file() and (labels := labels_beside(path)):
            paths[f"{name} labels"] = labels
        if name != "model" and is_listing(path):
            folder, files, _ = listed_files(path)
            further[f"{name} pictures"] = hash_of([digest(folder / file) for file in files])
    return further | {key: digest(path) for key, path in paths.items()}
