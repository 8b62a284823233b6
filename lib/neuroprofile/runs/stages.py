"""The stages of a run. Each is a notebook, which comes with the project, in a checkout or inside a wheel."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neuroprofile.files import digest, hash_of, read_json
from neuroprofile.runs.settings import Settings, Values, require_known

PACKAGE = Path(__file__).resolve().parents[1]
IN_CHECKOUT = not (PACKAGE / "_bundled").is_dir()
ROOT = PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE / "_bundled"
PAPER_TABLES, REFERENCE_SWEEP = ROOT / "data/paper", ROOT / "data/reference/sweep"


# In order, each with the last stage whose results it needs.
STAGES = {
    "01_train": None,
    "02_extract": "01_train",
    "03_density": "02_extract",
    "04_derive_data": "03_density",
    "05_stats": "04_derive_data",
    "06_figures": "05_stats",
    "07_transformations": "03_density",
    "08_monitor": "03_density",
    "09_sensitivity": "04_derive_data",
    "10_errors": "03_density",
    "variability": None,
}
LAST_OF_PAPER = "06_figures"
# How `neuroprofile run` tells a notebook that it holds the folder, and that the user trusts the model.
BATCH_VARIABLE, TRUST_VARIABLE = "NEUROPROFILE_BATCH", "NEUROPROFILE_BATCH_TRUST"
# These have a row per image, and are too large to keep outside their run.
PER_IMAGE_TABLES = ("distances", "real_distances", "rotations", "family_distances", "parts", "duplicates")


def notebook_path(name: str) -> Path:
    return ROOT / "notebooks" / f"{name}.ipynb"


def default_run_folder(name: str) -> Path:
    """Where notebooks look without being told, the same from JupyterLab, papermill and nbval."""
    return (ROOT if IN_CHECKOUT else Path.cwd()) / "runs" / name


def needs(name: str) -> list[str]:
    """The stages that must come before this one, in order."""
    return [*needs(before), before] if (before := STAGES.get(name)) else []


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


def settings_taken(name: str) -> list[str]:
    return [each for each in parameters(name) if each in Settings.model_fields]


def require_parameters(name: str, namespace: Mapping[str, Any]) -> None:
    """Refuse a `papermill -p` that this notebook does not have, of which papermill only warns."""
    injected = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    for given in re.findall(r"(?m)^(\w+) = ", "".join(injected[-1:])):
        require_known(given, ["trust_model", *parameters(name)])


def library_hash() -> str:
    return hash_of([digest(path) for path in (*sorted(PACKAGE.rglob("*.py")), PAPER_TABLES)])


def concerns(name: str, settings: Values) -> bool:
    """The reference sweep says nothing about a user's own model or images."""
    return name != "variability" or bool(settings["sweep"]) or not (settings["model"] or settings["train"])


def select_stages(selection: str | None) -> list[str]:
    """Stage names, in order, from text such as "01-06,08"."""
    order = list(STAGES)
    if selection is None:
        return order

    def position(word: str) -> int:
        for index, name in enumerate(order):
            if word.strip().zfill(2) in (name, name.partition("_")[0]):
                return index
        raise ValueError(f"There is no stage {word!r}. Write them like 01-06,08, from: {', '.join(order)}.")

    chosen: set[int] = set()
    for item in selection.split(","):
        first, dash, last = item.partition("-")
        if not (span := range(position(first), position(last if dash else first) + 1)):
            raise ValueError(f"The stages {item} run backwards. Write the earlier one first.")
        chosen.update(span)
    return [order[index] for index in sorted(chosen)]
