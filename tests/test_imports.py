import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import neuroprofile

PACKAGE = Path(neuroprofile.__file__).parent
# Each module on the left may be imported only from the parts of the package on the right.
ALLOWED = {
    "neuroprofile.cli": ("__main__.py",),
    "neuroprofile.run": ("__init__.py", "cli.py", "run/", "report/", "explore/"),
    "neuroprofile.report": ("cli.py", "run/", "report/"),
    "neuroprofile.explore": ("cli.py", "explore/"),
    "papermill": ("run/",),
    "tensorflow": ("models/keras/",),
    "keras": ("models/keras/",),
    "torch": ("models/torch.py",),
    "onnx": ("models/onnx.py",),
    "onnxruntime": ("models/onnx.py",),
    "ai_edge_litert": ("models/tflite.py",),
    "timm": ("models/hub.py",),
    "transformers": ("models/hub.py",),
    "neuroprofile.models.keras": ("models/",),
}


def imported_by(path):
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return {path.relative_to(PACKAGE): set(imported_by(path)) for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize("module", ALLOWED)
def test_imports_point_one_way(imports, module):
    importers = [
        path for path, names in imports.items() if any(f"{n}.".startswith(f"{module}.") for n in names)
    ]
    assert importers, f"nothing imports {module}, so its rule is out of date"
    assert [path for path in importers if not path.as_posix().startswith(ALLOWED[module])] == []


def test_a_framework_waits_until_a_model_is_opened():
    script = """
import sys, neuroprofile, neuroprofile.cli, neuroprofile.run.runner
for name in neuroprofile.__all__:
    getattr(neuroprofile, name)
print(sorted({"tensorflow", "keras", "torch", "onnxruntime", "ai_edge_litert"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Profiles"):
        _ = neuroprofile.Profiles
