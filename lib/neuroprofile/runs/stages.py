"""The notebooks and tables that come with the project, in a checkout or inside an installed wheel."""

import ast
import hashlib
import json
import re
from pathlib import Path

from neuroprofile.files import digest, read_json
from neuroprofile.runs.settings import Settings, Values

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
PER_IMAGE_TABLES = ("distances", "real_distances", "rotations", "family_distances", "parts")
# Parts of the package that only present a run, or that hold the notebooks themselves.
_NOT_COMPUTING = ("report", "explore", "_bundled")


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
    lines = ast.walk(ast.parse("\n".join(code_cells(name, "parameters"))))
    return [node.id for node in lines if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def settings_taken(name: str) -> list[str]:
    return [each for each in parameters(name) if each in Settings.model_fields]


def results(name: str) -> list[str]:
    """The names under which the notebook's code saves something."""
    code = re.sub(r"(?m)^\s*#.*", "", "\n".join(code_cells(name)))
    return list(dict.fromkeys(re.findall(r'\brun\.save\w*\(\s*"([^"]+)"', code)))


def library_hash() -> str:
    package = PACKAGE
    code = [
        path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in _NOT_COMPUTING
    ]
    return _hash([digest(path) for path in (*sorted(code), PAPER_TABLES)])


def code_hash(name: str, library: str) -> str:
    """Of the code cells alone, so that neither prose nor stored outputs make a stage stale."""
    return _hash([*code_cells(name), library])


def _hash(parts: list[str]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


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
