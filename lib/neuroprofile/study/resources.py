"""The notebooks and tables that come with the project, in a checkout or inside an installed wheel."""

from pathlib import Path

import pandas as pd

PACKAGE = Path(__file__).resolve().parents[1]
_CHECKOUT = PACKAGE.parents[1]
IN_CHECKOUT = not (PACKAGE / "_bundled").is_dir()
ROOT = _CHECKOUT if IN_CHECKOUT else PACKAGE / "_bundled"
REFERENCE_SWEEP = ROOT / "data" / "reference" / "sweep"


def notebook_path(name: str) -> Path:
    return ROOT / "notebooks" / f"{name}.ipynb"


def default_run_folder(name: str) -> Path:
    """Where notebooks look without being told, the same from JupyterLab, papermill and nbval."""
    return (_CHECKOUT if IN_CHECKOUT else Path.cwd()) / "runs" / name


def paper_tables() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Tables II to V (distances) and VI to VIII (tests), as the paper prints them."""
    return pd.read_csv(ROOT / "data/paper/distances.csv"), pd.read_csv(ROOT / "data/paper/tests.csv")
