"""When a neural network gets an input wrong, did its inner activity give that away?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neuroprofile.data import load_images
    from neuroprofile.metamorphic.affine import transform
    from neuroprofile.metamorphic.families import Combination, Perturbation, Rotation, Scaling, Translation
    from neuroprofile.metamorphic.search import find_failures
    from neuroprofile.network.classifier import Classifier
    from neuroprofile.profiles.histograms import ProfileModel
    from neuroprofile.profiles.monitor import Monitor
    from neuroprofile.stats.effect_sizes import cliffs_delta
    from neuroprofile.stats.two_sample import compare
    from neuroprofile.trace import Trace

__all__ = [
    "Classifier",
    "Combination",
    "Monitor",
    "Perturbation",
    "ProfileModel",
    "Rotation",
    "Scaling",
    "Trace",
    "Translation",
    "cliffs_delta",
    "compare",
    "find_failures",
    "load_images",
    "transform",
]

# Each name is imported on first use, so that only Classifier pays for TensorFlow.
_HOMES = {
    "Classifier": "network.classifier",
    "Combination": "metamorphic.families",
    "Monitor": "profiles.monitor",
    "Perturbation": "metamorphic.families",
    "ProfileModel": "profiles.histograms",
    "Rotation": "metamorphic.families",
    "Scaling": "metamorphic.families",
    "Trace": "trace",
    "Translation": "metamorphic.families",
    "cliffs_delta": "stats.effect_sizes",
    "compare": "stats.two_sample",
    "find_failures": "metamorphic.search",
    "load_images": "data",
    "transform": "metamorphic.affine",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'neuroprofile' has no attribute {name!r}")
    return getattr(import_module(f"neuroprofile.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
