"""Which software did the work."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata

from neuroprofile.arrays import usable_cores
from neuroprofile.resources import IN_CHECKOUT, ROOT

_PACKAGES = (
    "neuroprofile tensorflow tensorflow-cpu keras numpy scipy pandas scikit-learn numba matplotlib papermill "
    "pillow torch onnxruntime ai-edge-litert timm transformers"
)


def software() -> dict[str, object]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    machine = f"{platform.system()} on {platform.machine()}, {usable_cores()} cores"
    return {"packages": versions, "commit": _commit(), "machine": machine}


def _commit() -> str | None:
    if not (IN_CHECKOUT and (ROOT / ".git").exists()):
        return None

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()

    try:
        edited = git("status", "--porcelain", "--", "lib", "notebooks")
        return git("rev-parse", "--short=12", "HEAD") + (" with local edits" if edited else "")
    except (OSError, subprocess.CalledProcessError):
        return None
