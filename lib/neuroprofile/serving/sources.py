"""The user's own files that a result folder was made from: finding, hashing and protecting them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from neuroprofile.changes.kinds import kind_named
from neuroprofile.data.dataset import IMAGES
from neuroprofile.data.label_files import labels_beside
from neuroprofile.models.opening import model_file
from neuroprofile.storage.files import digest, hash_of
from neuroprofile.storage.manifest import belongs_to, made_by

# Settings that name a user's files. Results depend on what is in them, not on where they are.
SOURCES = ("model", "train", "test")


def require_spare(flag: str, output: Path | None, inputs: Iterable[Path], folder: Path | None = None) -> None:
    """Refuse an `output` that would write over one of the `inputs`, or over a file of any run or audit.

    `flag` is what the message calls the output. `folder` is that of a run or an audit which is still to be made.
    """
    if output is None:
        return
    if output.is_dir():
        raise ValueError(f"{output} is a folder. Name a file to write.")
    for given in map(Path.expanduser, inputs):
        if _is_part_of(output, given):
            raise ValueError(f"{flag} {output} would overwrite the input {given}. Choose another file.")
    result_folders = [parent for parent in output.resolve().parents if made_by(parent)]
    for parent in [folder, *result_folders]:
        if parent and belongs_to(parent, output):
            raise ValueError(
                f"{flag} {output} would be among the result files of {parent}. Choose another file."
            )


def _is_part_of(output: Path, given: Path) -> bool:
    """Whether `output` is the input `given`, its file of labels, or an input's file that it holds or lists."""
    kind = kind_named()
    if kind.is_input_file(output) and output.resolve().is_relative_to(given.resolve()):
        return True
    if not (output.exists() and given.is_file()):
        return False
    if kind.is_input_file(output) and (files := kind.files_in(given)):
        return any(output.samefile(files.folder / name) for name in files.names)
    return any(path and output.samefile(path) for path in (given, labels_beside(given)))


def source_files(settings: dict[str, Any], names: Iterable[str] = SOURCES) -> dict[str, Path]:
    """The user's files and folders that these settings name. A model from a repository has none."""
    paths = {}
    for name in filter(settings.get, names):
        path = model_file(settings[name]) if name == "model" else Path(settings[name])
        if path is None:
            continue
        if not path.exists():
            raise ValueError(f"{path} does not exist. Check the path given for {name}.")
        paths[name] = path
    return paths


def source_hashes(settings: dict[str, Any], kind: str = IMAGES) -> dict[str, str]:
    """Hashes of the user's files that these settings name, and of the labels and pictures that go with those.

    The keys are the setting's name, "NAME labels" and "NAME pictures".
    """
    hashes = {}
    if settings.get("model"):
        hashes["model"] = ""  # stays so for a model from a repository, which is known by its identity alone
    for name, path in source_files(settings).items():
        hashes[name] = digest(path)
        if name == "model" or not path.is_file():
            continue
        if labels := labels_beside(path):
            hashes[f"{name} labels"] = digest(labels)
        if files := kind_named(kind).files_in(path):
            hashes[f"{name} pictures"] = hash_of([digest(files.folder / file) for file in files.names])
    return hashes
