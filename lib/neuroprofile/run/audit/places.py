"""The files that an audit is given, checked before any work."""

from pathlib import Path

from neuroprofile.files import PathLike
from neuroprofile.run.folder import Run
from neuroprofile.run.manifest import AUDIT, Manifest, source_file
from neuroprofile.run.settings import Values

INPUTS = ("model", "test", "train", "unfamiliar", "against")


def input_paths(settings: Values) -> list[Path]:
    return [path for name in INPUTS if settings[name] and (path := source_file(name, settings[name]))]


def require_apart(folder: Path, settings: Values) -> None:
    Manifest(folder, AUDIT).require_apart(input_paths(settings))


def finished_audit(folder: PathLike, *, trust: bool = False) -> Run:
    audit = Run(folder, trust=trust, kind=AUDIT)
    audit.require()
    return audit
