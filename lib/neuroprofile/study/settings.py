"""Every setting of a run, and the presets. docs/settings.md says what each means."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from neuroprofile.checks import require_choice
from neuroprofile.metamorphic.families import Combination, Rotation, Scaling, Translation
from neuroprofile.metamorphic.noise import NOISE_KINDS
from neuroprofile.study.setting_kinds import Kind, choice, flag, names, number, path, shape, text, whole

Settings = dict[str, Any]
Group = dict[str, tuple[Any, Kind]]

SEED: Group = {"seed": (0, whole(0))}
DATA: Group = {
    "data": ("fashion-mnist", choice("fashion-mnist", "digits")),
    "data_dir": (None, path),
    "train": (None, path),
    "test": (None, path),
    "classes": (None, names),
    "image_shape": (None, shape),
    "train_size": (None, whole()),
    "test_size": (None, whole()),
}
NETWORK: Group = {
    "model": (None, path),
    "input_scale": (None, number()),
    "network": ("cnn", choice("cnn", "mlp")),
    "width": (1024, whole()),
    "activation": ("relu", choice("relu", "tanh")),
    "batch_norm": (False, flag),
    "epochs": (14, whole()),
    "batch_size": (128, whole()),
    "learning_rate": (2.5e-3, number()),
    "network_cache": (None, path),
}
LAYER: Group = {"layer": (None, text)}
HISTOGRAMS: Group = {
    "c": (1.0, number()),
    "floor": (1e-45, number(1)),
    "normalization": ("class", choice("class", "printed")),
    "spread": ("std", choice("std", "printed", "robust")),
    "binning": ("floor", choice("floor", "truncate")),
    "constant_neurons": ("exact", choice("exact", "ignore")),
}
COUNTED: Group = {"correct_only": (True, flag)}
DERIVED: Group = {
    "noise_size": (None, whole()),
    "noise_kind": ("uniform", choice(*NOISE_KINDS)),
    "rotation_size": (None, whole()),
    "rotation_step": (10.0, number(360)),
    "rotation_limit": (350.0, number(360)),
    "rotation_direction": ("ccw", choice("ccw", "cw", "both")),
    "bounded_size": (10_000, whole()),
    "bounded_step": (1.0, number(180)),
    "bounded_limit": (30.0, number(180)),
}
TESTS: Group = {"alpha": (0.05, number(1))}
RANGES: Group = {
    "max_rotation": (30.0, number(180)),
    "max_shift": (None, number()),
    "min_scale": (0.8, number(1)),
    "max_scale": (1.2, number()),
    "max_attack": (0.05, number(1)),
    "attack_steps": (10, whole()),
}
SEARCH: Group = {
    "search_size": (2000, whole()),
    "search_budget": (200, whole()),
    "max_pixel_noise": (0.2, number(1)),
    "approximate": (False, flag),
    "fine_tune": (True, flag),
    "fine_tune_sources": (3000, whole()),
    "fine_tune_steps": (600, whole()),
    "fine_tune_checks": (1000, whole()),
}
SPLIT: Group = {"split_seed": (0, whole(0))}
CONTEST: Group = {
    "min_class_size": (100, whole()),
    "contest_size": (None, whole()),
    "contest_sets": ("all", choice("all", "five")),
    "baselines": ("all", choice("all", "fast")),
    "evasion_size": (500, whole(0)),
    "evasion_budget": (1000, whole()),
}
SENSITIVITY: Group = {"sensitivity_size": (5000, whole())}
SWEEP: Group = {"sweep": (None, path)}

KNOWN: Group = {
    **SEED, **DATA, **NETWORK, **LAYER, **HISTOGRAMS, **COUNTED, **DERIVED, **TESTS,
    **RANGES, **SEARCH, **SPLIT, **CONTEST, **SENSITIVITY, **SWEEP,
}  # fmt: skip

PRESETS: dict[str, Settings] = {
    "paper": {},
    "quick": {
        "train_size": 3000,
        "test_size": 1000,
        "width": 128,
        "epochs": 3,
        "noise_size": 1000,
        "rotation_size": 1000,
        "bounded_size": 300,
        "attack_steps": 3,
        "search_size": 60,
        "search_budget": 30,
        "fine_tune_sources": 60,
        "fine_tune_steps": 10,
        "fine_tune_checks": 30,
        "contest_size": 100,
        "evasion_size": 20,
        "evasion_budget": 40,
        "sensitivity_size": 150,
    },
}


def preset_settings(preset: str) -> Settings:
    require_choice("preset", preset, PRESETS)
    return {name: default for name, (default, _) in KNOWN.items()} | PRESETS[preset]


def preset_sizes(preset: str) -> Settings:
    """Only the settings in which presets differ, to lay over a folder's own model and data."""
    return {name: value for name, value in preset_settings(preset).items() if name in PRESETS["quick"]}


def require_known(name: str, known: Collection[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(str(name), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The settings are: {', '.join(known)}."
        raise ValueError(f"There is no setting named {name!r}. {hint}")


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """`settings` with checked `changes`. None, or the word none, clears a setting that is optional."""
    result = dict(settings)
    for name, value in changes.items():
        require_known(name, KNOWN)
        default, kind = KNOWN[name]
        cleared = default is None and (value is None or value in ("none", "None"))
        result[name] = None if cleared else kind(name, value)
    if (result["train"] is None) != (result["test"] is None):
        raise ValueError("Give both --train and --test, or neither.")
    for family in (paper_rotation, bounded_rotation, affine_ranges):
        try:
            family(result)
        except ValueError as error:
            raise ValueError(
                f"The settings of the {family.__name__.replace('_', ' ')} conflict: {error}"
            ) from error
    return result


def paper_rotation(settings: Mapping[str, Any]) -> Rotation:
    return Rotation(**{name: settings[f"rotation_{name}"] for name in ("limit", "step", "direction")})


def bounded_rotation(settings: Mapping[str, Any]) -> Rotation:
    return Rotation(limit=settings["bounded_limit"], step=settings["bounded_step"])


def affine_ranges(settings: Mapping[str, Any], **sampling: int) -> Combination:
    return Combination(
        rotation=Rotation(limit=settings["max_rotation"], step=min(1, settings["max_rotation"])),
        translation=Translation(limit=settings["max_shift"]),
        scaling=Scaling(low=settings["min_scale"], high=settings["max_scale"]),
        **sampling,
    )
