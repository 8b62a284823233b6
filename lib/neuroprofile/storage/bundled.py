"""The files that come with the project, in a checkout or inside a wheel: its code, notebooks and tables."""

import ast
from pathlib import Path

from neuroprofile.storage.files import digest, hash_of, read_json

PACKAGE = Path(__file__).resolve().parents[1]
IN_CHECKOUT = not (PACKAGE / "_bundled").is_dir()
ROOT = PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE / "_bundled"
PAPER_TABLES = ROOT / "data/paper"


def notebook_path(name: str) -> Path:
    return ROOT / "notebooks" / f"{name}.ipynb"


def default_run_folder(name: str) -> Path:
    """Where notebooks look without being told, the same from JupyterLab, papermill and nbval."""
    return (ROOT if IN_CHECKOUT else Path.cwd()) / "runs" / name


def code_cells(name: str, tag: str | None = None) -> list[str]:
    return [code for code, tags in _tagged_code(notebook_path(name)) if tag is None or tag in tags]


def executed_code(notebook: Path) -> list[str]:
    """Without the cell that papermill added, which has the user's paths."""
    return [code for code, tags in _tagged_code(notebook) if "injected-parameters" not in tags]


def _tagged_code(notebook: Path) -> list[tuple[str, list[str]]]:
    cells = [cell for cell in read_json(notebook)["cells"] if cell["cell_type"] == "code"]
    return [("".join(cell["source"]), cell["metadata"].get("tags", [])) for cell in cells]


def parameters(name: str) -> list[str]:
    """The names in a notebook's parameters cell."""
    lines = ast.walk(ast.parse("\n".join(code_cells(name, "parameters"))))
    return [node.id for node in lines if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def library_hash() -> str:
    return hash_of([digest(path) for path in (*sorted(PACKAGE.rglob("*.py")), PAPER_TABLES)])
