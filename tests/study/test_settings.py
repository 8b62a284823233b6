import json
from pathlib import Path

import pytest

from neuroprofile.audit.settings import changed
from neuroprofile.cli import main
from neuroprofile.study import runner
from neuroprofile.study.settings import PRESETS, Settings, preset_settings

PAPER = preset_settings("paper")


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_passes_its_own_checks_and_survives_json(preset):
    settings = preset_settings(preset)
    assert set(settings) == set(Settings.model_fields)
    assert changed(PAPER, json.loads(json.dumps(settings)), Settings) == settings


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("input_scale", "1/255", 1 / 255),
        ("floor", "1e-30", 1e-30),
        ("train_size", "1e3", 1000),
        ("seed", "9007199254740993", 9007199254740993),
        ("batch_norm", "Yes", True),
        ("correct_only", "false", False),
        ("classes", "cat, dog", ["cat", "dog"]),
        ("image_shape", "12x10x3", [12, 10, 3]),
        ("layer", "007", "007"),
        ("test_size", "none", None),
    ],
)
def test_text_becomes_a_typed_value(name, text, value):
    result = changed(preset_settings("quick"), {name: text}, Settings)[name]
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("c", "0"),
        ("c", "nan"),
        ("c", "1/0"),
        ("c", "none"),
        ("c", True),
        ("floor", "2"),
        ("epochs", "2.5"),
        ("seed", "-1"),
        ("network", "resnet"),
        ("batch_norm", "maybe"),
        ("classes", "cat,cat"),
        ("image_shape", "28"),
        ("layer", ""),
    ],
)
def test_a_bad_value_names_its_setting(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        changed(PAPER, {name: value}, Settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epoch": 3}, "Did you mean epochs"),
        ({"zzz": 3}, "The settings are: seed"),
        ({"train": "train.csv"}, "both --train and --test"),
        ({"min_scale": 0.9, "max_scale": 0.5}, "conflict"),
    ],
)
def test_unknown_and_conflicting_settings_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        changed(PAPER, changes, Settings)


@pytest.fixture
def requested(monkeypatch):
    """What the command line asks of the runner: the folder, the settings and the trust."""

    def request(*arguments):
        calls = []
        monkeypatch.setattr(
            runner, "run_study", lambda *given, trust: calls.append((given[0], given[2], trust))
        )
        assert main(["run", *arguments]) == 0
        return calls[0]

    return request


def test_the_default_is_the_paper_preset_without_trust(requested):
    assert requested() == (Path("runs/paper"), PAPER, False)


def test_flags_win_over_set_and_that_over_the_preset(requested):
    folder, settings, trust = requested(
        "--layer",
        "flag",
        "--preset",
        "quick",
        "--set",
        "layer=set",
        "epochs=7",
        "--set",
        "c=2",
        "--trust-model",
    )
    assert (folder, trust) == (Path("runs/quick"), True)
    assert settings == PAPER | PRESETS["quick"] | {"layer": "flag", "epochs": 7, "c": 2.0}


def test_paths_are_made_absolute_for_the_notebooks(requested):
    assert requested("--model", "mine.keras")[1]["model"] == str(Path.cwd() / "mine.keras")
