import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import neuroprofile
from neuroprofile.cli import main

PACKAGE = Path(neuroprofile.__file__).parent
# Each may import only those after it, and the helpers that lie beside them.
LAYERS = [
    *("__init__", "__main__", "cli", "study", "audit", "explore", "serving", "detectors", "images"),
    *("text", "rows", "changes", "models", "data", "stats", "plots", "storage"),
]
# Each package on the left may be imported only by the modules on the right.
CONFINED = {
    "papermill": {"study.execution"},
    "tensorflow": {"models.keras"},
    "keras": {"models.keras"},
    "torch": {"models.torch", "models.text", "models.onednn"},
    "onnx": {
        "models.onnx",
        "serving.export.graph",
        "serving.export.network",
        "serving.export.guarded_model",
        "serving.export.file",
    },
    "onnxruntime": {"models.onnx", "serving.export.guarded_model"},
    "ai_edge_litert": {"models.tflite"},
    "timm": {"models.hub"},
    "transformers": {"models.hub"},
    "distributed": {"serving.cluster"},
}


@pytest.fixture(scope="module")
def imports():
    """The dotted names that each module imports, at any depth of its code."""
    found = {}
    for path in PACKAGE.rglob("*.py"):
        names = found[".".join(path.relative_to(PACKAGE).with_suffix("").parts)] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names.update(f"{stem}{alias.name}." for alias in node.names)
    return found


@pytest.fixture(scope="module")
def own(imports):
    """The modules of ours that each one imports."""
    return {
        module: {
            other for other in imports if any(name.startswith(f"neuroprofile.{other}.") for name in names)
        }
        for module, names in imports.items()
    }


def test_imports_point_down_with_no_circle(own):
    def depth(module):
        return LAYERS.index(top) if (top := module.partition(".")[0]) in LAYERS else len(LAYERS)

    assert [(module, other) for module in own for other in own[module] if depth(other) < depth(module)] == []
    TopologicalSorter(own).prepare()


def packages_importing(package, own):
    """The other packages, and top-level modules, that import a module of this package."""
    importers = {module for module in own if any(other.startswith(f"{package}.") for other in own[module])}
    return {module.partition(".")[0] for module in importers} - {package}


def test_every_package_has_its_place_in_the_layout():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(LAYERS)


def test_only_the_command_line_imports_the_study(own):
    assert packages_importing("study", own) == {"cli"}


def test_the_core_knows_images_only_as_an_input_kind(own):
    importers = {module for module in own if any(other.startswith("images.") for other in own[module])}
    made_for_images = ("images.", "study.", "explore.", "serving.export.")
    # The package's own file names the public classes, for type checkers.
    assert {module for module in importers if not module.startswith(made_for_images)} == {"__init__"}


@pytest.mark.parametrize("package", CONFINED)
def test_a_framework_is_imported_in_its_own_file(imports, package):
    importers = {
        module for module in imports if any(name.startswith(f"{package}.") for name in imports[module])
    }
    assert importers == CONFINED[package]


def test_the_public_names_and_the_command_import_no_extra_and_no_plotting_library():
    script = """
import sys, neuroprofile, neuroprofile.cli
for name in neuroprofile.__all__:
    getattr(neuroprofile, name)
heavy = {"tensorflow", "keras", "torch", "onnxruntime", "ai_edge_litert", "papermill", "IPython", "matplotlib"}
print(sorted(heavy & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


def test_importing_a_public_subpackage_loads_none_of_its_dependencies():
    script = """
import sys, neuroprofile.study, neuroprofile.stats, neuroprofile.plots
print(sorted({"numpy", "pandas", "scipy", "matplotlib", "seaborn"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


@pytest.mark.parametrize(
    ("package", "module", "command", "extra"),
    [
        ("papermill", "study.execution", "run", "study"),
        ("ipywidgets", "explore.panels", "explore folder", "study"),
        ("distributed", "serving.cluster", "sweep file.yml", "sweep"),
        ("tensorflow", "models.keras", "audit m.keras --test m.keras", "keras"),
        ("onnx", "models.onnx", "audit m.onnx --test m.onnx", "onnx"),
        ("ai_edge_litert", "models.tflite", "audit m.tflite --test m.tflite", "tflite"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(
    tmp_path, monkeypatch, capsys, package, module, command, extra
):
    monkeypatch.chdir(tmp_path)
    for suffix in ("keras", "onnx", "tflite"):
        Path(f"m.{suffix}").touch()
    for name in (module, "study.runner", "study.sweep", "explore.exploring"):
        monkeypatch.delitem(sys.modules, f"neuroprofile.{name}", raising=False)
        parent, _, child = f"neuroprofile.{name}".rpartition(".")
        monkeypatch.delattr(sys.modules.get(parent), child, raising=False)
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert main(command.split()) == 2
    assert f'pip install "neuroprofile[{extra}]"' in capsys.readouterr().err


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Profiles"):
        _ = neuroprofile.Profiles
