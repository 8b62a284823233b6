"""What programs written against a release may use. version_1/interface.json is that record: only add to it."""

import ast
import inspect
import json
from importlib import import_module
from pathlib import Path

import nbformat
import pytest

from neuroprofile.cli import main
from neuroprofile.runs.settings import preset_settings

RELEASED = json.loads((Path(__file__).parent / "version_1/interface.json").read_text())
NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def find(dotted):
    """The object at "module:Name.attribute"."""
    module, _, path = dotted.partition(":")
    found = import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return found


def arguments(function):
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_takes_the_arguments_that_it_took(name):
    then, found = RELEASED["names"][name], find(name)
    if then is not None:
        now = arguments(found)
        by_position = [argument for argument in then if argument[1] != "KEYWORD_ONLY"]
        assert now[: len(by_position)] == by_position
        assert [argument for argument in then if argument not in now] == []
        assert [argument for argument in now if argument not in then and argument[2] == "required"] == []


def test_every_name_is_still_exported():
    for name in RELEASED["names"]:
        module, _, path = name.partition(":")
        assert path.partition(".")[0] in import_module(module).__all__


def test_shape_needed_is_a_value_error():
    assert issubclass(find("neuroprofile.data:ShapeNeeded"), ValueError)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(RELEASED["flags"][command]) <= set(capsys.readouterr().out.split())


def test_exit_statuses_keep_their_numbers():
    # The tests of each command bring these outcomes about.
    assert {name: find(f"neuroprofile.cli:{name}") for name in RELEASED["statuses"]} == RELEASED["statuses"]


@pytest.mark.parametrize("preset", RELEASED["presets"])
def test_settings_keep_their_names_and_defaults(preset):
    then, now = RELEASED["presets"][preset], preset_settings(preset)
    assert {name: now[name] for name in then} == then


@pytest.mark.parametrize("name", RELEASED["notebooks"])
def test_a_notebook_keeps_its_parameters(name):
    cells = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells
    [cell] = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    assert set(RELEASED["notebooks"][name]) <= {line.targets[0].id for line in ast.parse(cell.source).body}


@pytest.mark.parametrize("name", RELEASED["tables"])
def test_a_table_keeps_its_columns_in_their_order(name, quick_run):
    header = (quick_run / f"tables/{name}.csv").read_text(encoding="utf-8").partition("\n")[0].split(",")
    assert [column for column in header if column in RELEASED["tables"][name]] == RELEASED["tables"][name]
