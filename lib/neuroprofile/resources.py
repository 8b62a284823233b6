"""The notebooks and tables that come with the project, in a checkout or inside an installed wheel."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_CHECKOUT = PACKAGE.parents[1]
IN_CHECKOUT = not (PACKAGE / "_bundled").is_dir()
ROOT = _CHECKOUT if IN_CHECKOUT else PACKAGE / "_bundled"
PAPER_TABLES = ROOT / "data" / "paper"
REFERENCE_SWEEP = ROOT / "data" / "reference" / "sweep"


def notebook_path(name: str) -> Path:
    return ROOT / "notebooks" / f"{name}.ipynb"


def default_run_folder(name: str) -> Path:
    """Where notebooks look without being told, the same from JupyterLab, papermill and nbval."""
    return (_CHECKOUT if IN_CHECKOUT else Path.cwd()) / "runs" / name
