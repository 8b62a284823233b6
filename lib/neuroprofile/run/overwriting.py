"""The one check that a file which a command is told to write destroys nothing."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from neuroprofile.data.pairing import labels_beside
from neuroprofile.data.picture_files import is_picture
from neuroprofile.run.manifest import Manifest, belongs_to, kind_of_files


def require_spare(
    flag: str, output: Path | None, inputs: Iterable[Path | None], folder: Path | None = None
) -> None:
    """`output` may be none of the inputs, and no file of a run or an audit, such as the one to come in `folder`."""
    if output is None:
        return
    if output.is_dir():
        raise ValueError(f"{output} is a folder. Name a file to write.")
    for given in filter(None, inputs):
        if _is_read_with(output, given.expanduser()):
            raise ValueError(f"{flag} {output} would write over the input {given}. Choose another file.")
    for parent in filter(None, [folder, *filter(_holds_a_run, output.resolve().parents)]):
        if belongs_to(parent, output):
            raise ValueError(f"{flag} {output} is among the files of {parent}. Choose another file.")


def _is_read_with(output: Path, given: Path) -> bool:
    if given.is_dir():
        return is_picture(output) and output.resolve().is_relative_to(given.resolve())
    return (
        given.is_file()
        and output.exists()
        and any(map(output.samefile, filter(None, [given, labels_beside(given)])))
    )


def _holds_a_run(folder: Path) -> bool:
    with suppress(ValueError, OSError):  # another program's manifest.json
        return bool(kind_of_files(folder)) or Manifest(folder, None).path.is_file()
    return False
