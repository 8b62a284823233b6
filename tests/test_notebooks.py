import ast
import dis
import re
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

from neuroprofile.audit.settings import AuditSettings
from neuroprofile.study.settings import PRESETS, Settings, preset_settings
from neuroprofile.study.stages import STAGES, settings_taken

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
USER_NOTEBOOKS = ("audit", "drift", "tutorial")
PUBLIC_PACKAGES = ("neuroprofile", "neuroprofile.study", "neuroprofile.stats", "neuroprofile.plots")


def code_cells(name):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def tagged(name, tag):
    return [cell for cell in code_cells(name) if tag in cell.metadata.get("tags", [])]


def assigned(cells):
    """The global names that the cells bind. Those of functions and comprehensions are not among them."""
    source = "\n".join(TransformerManager().transform_cell(cell.source) for cell in cells)
    steps = dis.get_instructions(compile(source, "notebook", "exec"))
    return {step.argval for step in steps if step.opname in ("STORE_NAME", "STORE_GLOBAL")}


def defaults_shown(stage):
    """The settings that have a value in the cell. The others follow the preset or an earlier notebook."""
    earlier = {name for each in STAGES if each < stage for name in settings_taken(each)}
    own = (name for name in settings_taken(stage) if name not in earlier and name not in PRESETS["quick"])
    return {name: value for name in own if (value := Settings.model_fields[name].default) is not None}


def test_every_numbered_notebook_is_a_stage():
    others = (*USER_NOTEBOOKS, "explore", "beyond_images")
    assert [name for name in NOTEBOOKS if name not in others] == list(STAGES)


def test_the_audits_parameters_are_the_usual_inputs_with_their_defaults():
    (cell,) = tagged("audit", "parameters")
    values = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(cell.source).body}
    usual = ("model", "test", "train", "input_scale")
    defaults = {name: AuditSettings.model_fields[name].default for name in usual}
    assert values == {**defaults, "run_dir": None, "trust_model": False}


def test_no_result_in_the_audits_notebook_is_named_like_a_setting():
    # Running the first cells again would otherwise pass the result on as that setting.
    _parameters, *others = code_cells("audit")
    assert assigned(others) & set(AuditSettings.model_fields) == set()


def library_names(name):
    """The dotted names of ours that a notebook imports, or reads from a subpackage that it has imported."""
    tree = ast.parse("\n".join(cell.source for cell in code_cells(name)))
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: stem + alias.name for alias in node.names}
    used = set(imported.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and imported.get(ast.unparse(node.value)) in PUBLIC_PACKAGES:
            used.add(f"{imported[ast.unparse(node.value)]}.{node.attr}")
    return {dotted for dotted in used if dotted.startswith("neuroprofile")}


@pytest.mark.parametrize("name", USER_NOTEBOOKS)
def test_a_users_notebook_has_public_names_alone(name):
    packages = ("neuroprofile", "neuroprofile.plots")
    public = {f"{package}.{each}" for package in packages for each in import_module(package).__all__}
    used = library_names(name)
    assert "neuroprofile.Audit" in used
    assert used - public - set(packages) == set()


@pytest.mark.parametrize("name", [*STAGES, "beyond_images"])
def test_a_notebook_of_the_study_uses_only_the_public_interface(name):
    public = {f"{package}.{each}" for package in PUBLIC_PACKAGES for each in import_module(package).__all__}
    used = library_names(name)
    assert f"neuroprofile.study.{'Stage' if name in STAGES else 'BeyondImages'}" in used
    assert used - public - set(PUBLIC_PACKAGES) == set()


@pytest.mark.parametrize("package", PUBLIC_PACKAGES[1:])
def test_each_name_of_a_public_subpackage_exists_and_is_documented(package):
    page = (FOLDER.parent / "docs/study-library.md").read_text(encoding="utf-8")
    section = page.partition(f"\n## {package}\n")[2].partition("\n## ")[0]
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", section))))
    module = import_module(package)
    assert set(module.__all__) - documented == set()
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("name", STAGES)
def test_nbval_compares_a_real_number(name):
    outputs = [output for cell in tagged(name, "nbval-check-output") for output in cell.outputs]
    texts = [output.get("text") or output.data["text/plain"] for output in outputs]
    assert re.search(r"\d\.\d|\d%", " ".join(texts))


@pytest.mark.parametrize("name", [*STAGES, *USER_NOTEBOOKS, "beyond_images"])
def test_a_notebook_ends_with_what_it_found(name):
    cells = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4).cells
    headings = [cell.source.splitlines()[0] for cell in cells if cell.source.startswith("## ")]
    assert headings[-1] == "## What we found"


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_stored_outputs_are_small_and_tell_nothing_of_a_machine(name):
    outputs = [output for cell in code_cells(name) for output in cell.outputs]
    assert not any(output.output_type == "error" or output.get("name") == "stderr" for output in outputs)
    words = [(output.get("text"), dict(output.get("data", {}), **{"image/png": ""})) for output in outputs]
    assert not re.search(r"/(home|tmp|root|work|Users)/|\[\d\d:\d\d<", str(words))
    assert (FOLDER / f"{name}.ipynb").stat().st_size < 900_000  # GitHub is slow to show more


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_no_parameter_is_assigned_again(name):
    # Running the first cells again would otherwise pass the new value on as a setting.
    parameters = tagged(name, "parameters")
    others = [cell for cell in code_cells(name) if cell not in parameters]
    assert assigned(parameters) & assigned(others) == set()


@pytest.mark.parametrize("name", STAGES)
def test_the_parameters_cell_shows_each_default(name):
    (cell,) = tagged(name, "parameters")
    values = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(cell.source).body}
    assert values.pop("trust_model", False) is False
    assert values == dict.fromkeys(("run_dir", "preset", *settings_taken(name))) | defaults_shown(name)
    paper, quick = preset_settings("paper"), preset_settings("quick")
    for setting in set(settings_taken(name)) - set(defaults_shown(name)):
        remark = re.search(rf"(?m)^{setting} = None(.*)", cell.source)[1]
        said = re.findall(r"[\d.]*\d|\w+", remark)
        assert {str(each[setting]) for each in (paper, quick) if each[setting] is not None} <= set(said), (
            setting
        )


def test_every_setting_is_a_parameter_of_some_notebook():
    assert {setting for name in STAGES for setting in settings_taken(name)} == set(Settings.model_fields)


@pytest.mark.parametrize("name", STAGES)
def test_stages_have_no_widgets(name):
    # An error in a widget's callback would not fail the run.
    assert not any("ipywidgets" in cell.source for cell in code_cells(name))


@pytest.mark.parametrize("name", STAGES)
def test_the_last_cell_asks_for_all_that_is_saved(name):
    *cells, last = (cell.source for cell in code_cells(name))
    assert re.findall(r'"(.+?)"', last) == list(
        dict.fromkeys(re.findall(r'run\.save\w*\(\s*"(.+?)"', "\n".join(cells)))
    )
