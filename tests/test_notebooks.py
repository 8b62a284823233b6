import ast
import dis
from pathlib import Path

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

import neuroprofile
from neuroprofile.run.audit.settings import AuditSettings
from neuroprofile.run.settings import Settings
from neuroprofile.run.stages import STAGES, settings_taken

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(path.stem for path in FOLDER.glob("*.ipynb"))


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


def test_every_numbered_notebook_is_a_stage():
    assert [name for name in NOTEBOOKS if name not in ("audit", "explore", "tutorial")] == list(STAGES)


def test_the_audits_parameters_are_its_settings_with_their_defaults():
    (cell,) = tagged("audit", "parameters")
    values = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(cell.source).body}
    defaults = {name: field.default for name, field in AuditSettings.model_fields.items()}
    assert values == {"run_dir": None, "trust_model": False, **defaults}


def test_the_tutorial_uses_public_names_alone():
    lines = ast.walk(ast.parse("\n".join(cell.source for cell in code_cells("tutorial"))))
    imports = [line for line in lines if isinstance(line, ast.ImportFrom) and "neuroprofile" in line.module]
    assert {line.module for line in imports} == {"neuroprofile"}
    assert {name.name for line in imports for name in line.names} <= set(neuroprofile.__all__)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_no_outputs_are_committed(name):
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(name))


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_no_parameter_is_assigned_again(name):
    # Running the first cells again would otherwise pass the new value on as a setting.
    parameters = tagged(name, "parameters")
    others = [cell for cell in code_cells(name) if cell not in parameters]
    assert assigned(parameters) & assigned(others) == set()


@pytest.mark.parametrize("name", STAGES)
def test_the_parameters_are_the_stages_settings_and_none_is_set(name):
    (cell,) = tagged(name, "parameters")
    values = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(cell.source).body}
    assert values.pop("trust_model", False) is False
    assert values == dict.fromkeys(("run_dir", "preset", *settings_taken(name)))


def test_every_setting_is_a_parameter_of_some_notebook():
    assert {setting for name in STAGES for setting in settings_taken(name)} == set(Settings.model_fields)


@pytest.mark.parametrize("name", STAGES)
def test_nbval_has_a_cell_to_compare(name):
    assert tagged(name, "nbval-check-output")


@pytest.mark.parametrize("name", STAGES)
def test_stages_have_no_widgets(name):
    # An error in a widget's callback would not fail the run.
    assert not any("ipywidgets" in cell.source for cell in code_cells(name))
