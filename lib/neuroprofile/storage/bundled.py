"""The files that come with the project, in a checkout or inside a wheel: its code, notebooks and tables."""

import ast
from pathlib import Path

from neuroprofile.storage.files import digest, hash_of, read_json

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the notebooks and tables in _bundled/. A checkout has them beside lib/.
IN_CHECKOUT = not (PACKAGE / "_bundled").is_dir()
ROOT = PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE / "_bundled"
PAPER_TABLES = ROOT / "data/paper"


def notebook_path(name: str) -> Path:
    return ROOT / "notebooks" / f"{name}.ipynb"


def default_run_folder(name: str) -> Path:
    """Where a notebook works if it is given no folder. It is the same under JupyterLab, papermill and nbval."""
    parent = ROOT if IN_CHECKOUT else Path.cwd()
    return parent / "runs" / name


def code_cells(name: str, tag: str | None = None) -> list[str]:
    """The code cells of one of our notebooks, or only those with this `tag`."""
    return [code for code, tags in _code_and_tags(notebook_path(name)) if tag is None or tag in tags]


def executed_code(notebook: Path) -> list[str]:
    """The code cells of an executed notebook, without the cell that papermill added, which has the user's paths."""
    return [code for code, tags in _code_and_tags(notebook) if "injected-parameters" not in tags]


def _code_and_tags(notebook: Path) -> list[tuple[str, list[str]]]:
    cells = [cell for cell in read_json(notebook)["cells"] if cell["cell_type"] == "code"]
    return [("".join(cell["source"]), cell["metadata"].get("tags", [])) for cell in cells]


def parameters(name: str) -> list[str]:
    """The names that a notebook's parameters cell assigns."""
    code = "\n".join(code_cells(name, "parameters"))
    nodes = ast.walk(ast.parse(code))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def library_hash() -> str:
    """A hash of the library's code and the paper's tables. Stored results are reused only while it is the same."""
    paths = [*sorted(PACKAGE.rglob("*.py")), PAPER_TABLES]
    return hash_of([digest(path) for path in paths])
