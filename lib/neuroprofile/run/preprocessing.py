"""The preprocessing that settings and flags ask for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from neuroprofile.models.preprocess import Preprocess

# Each setting, with its field of `Preprocess`.
PREPROCESS_SETTINGS = {"input_scale": "scale"} | {
    name: name for name in ("mean", "std", "bgr", "resize", "crop", "interpolation", "bits")
}


def preprocess_under(settings: Mapping[str, Any], usual: Preprocess) -> Preprocess:
    """`usual`, but for what `settings` give."""
    given = {field: settings.get(name) for name, field in PREPROCESS_SETTINGS.items()}
    return replace(usual, **{field: value for field, value in given.items() if value is not None})
