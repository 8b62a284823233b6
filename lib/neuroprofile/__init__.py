"""When a neural network gets an input wrong, did its inner activity give that away?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neuroprofile.audit.audit import Audit
    from neuroprofile.changes.families import Combination, Perturbation, Rotation, Scaling, Translation
    from neuroprofile.changes.geometric import transform
    from neuroprofile.changes.photometric import Blur, Brightness, Contrast, GaussianNoise, Jpeg, Occlusion
    from neuroprofile.changes.search import find_failures
    from neuroprofile.data.loading import load_images
    from neuroprofile.detectors.error_model import ErrorModel
    from neuroprofile.detectors.histograms import ProfileModel
    from neuroprofile.detectors.monitor import Monitor
    from neuroprofile.models.classifier import Classifier
    from neuroprofile.models.preprocess import Preprocess
    from neuroprofile.stats.effect_sizes import cliffs_delta
    from neuroprofile.stats.two_sample import compare
    from neuroprofile.trace import Trace

__all__ = [
    "Audit",
    "Blur",
    "Brightness",
    "Classifier",
    "Combination",
    "Contrast",
    "ErrorModel",
    "GaussianNoise",
    "Jpeg",
    "Monitor",
    "Occlusion",
    "Perturbation",
    "Preprocess",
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

# Each name is imported on first use, so that a program pays only for what it uses.
_HOMES = {
    "Audit": "audit.audit",
    "Blur": "changes.photometric",
    "Brightness": "changes.photometric",
    "Classifier": "models.classifier",
    "Combination": "changes.families",
    "Contrast": "changes.photometric",
    "ErrorModel": "detectors.error_model",
    "GaussianNoise": "changes.photometric",
    "Jpeg": "changes.photometric",
    "Monitor": "detectors.monitor",
    "Occlusion": "changes.photometric",
    "Perturbation": "changes.families",
    "Preprocess": "models.preprocess",
    "ProfileModel": "detectors.histograms",
    "Rotation": "changes.families",
    "Scaling": "changes.families",
    "Trace": "trace",
    "Translation": "changes.families",
    "cliffs_delta": "stats.effect_sizes",
    "compare": "stats.two_sample",
    "find_failures": "changes.search",
    "load_images": "data.loading",
    "transform": "changes.geometric",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'neuroprofile' has no attribute {name!r}")
    return getattr(import_module(f"neuroprofile.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
