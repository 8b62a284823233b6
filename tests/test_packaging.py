import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
STUDY = ("keras", "onnx", "study", "sweep")
CONDA_NAMES = {"matplotlib": "matplotlib-base", "seaborn": "seaborn-base", "tensorflow": "tensorflow-cpu"}


def declared(*extras):
    optional = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    return [Requirement(line) for line in PROJECT["dependencies"] + optional if "neuroprofile" not in line]


def pins(files="requirements*.txt"):
    lines = [line for path in ROOT.glob(files) for line in path.read_text().splitlines()]
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {canonicalize_name(pin.name): pin for pin in requirements}


def test_requirements_are_exact_versions_without_addresses():
    assert {tuple(part.operator for part in pin.specifier) for pin in pins().values()} == {("==",)}


def test_each_dependency_is_pinned_within_its_range_and_for_its_platforms():
    pinned = pins()
    for wanted in declared(*STUDY, "test", "torch", "onnx", "tflite", "parquet", "export", "bulk"):
        pin = pinned[canonicalize_name(wanted.name)]
        (exact,) = pin.specifier
        assert exact.version in wanted.specifier, wanted
        assert pin.marker == wanted.marker, wanted


def test_make_lab_installs_all_that_the_notebooks_need():
    assert {canonicalize_name(each.name) for each in declared(*STUDY)} <= set(pins("requirements.txt"))


def test_the_conda_environment_asks_for_the_same_dependencies():
    environment = yaml.safe_load((ROOT / "environment.yml").read_text())
    wanted = {f"{CONDA_NAMES.get(each.name, each.name)}{each.specifier}" for each in declared(*STUDY)}
    *from_conda, pip_section = environment["dependencies"]
    assert {*from_conda, *pip_section["pip"]} == wanted | {f"python{PROJECT['requires-python']}", "pip"}
    assert environment["channels"] == ["conda-forge", "nodefaults"]


def test_the_citation_names_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert [citation[key] for key in ("title", "version", "license")] == [
        PROJECT[key] for key in ("name", "version", "license")
    ]
