"""When a neural network gets an input wrong, did its inner activity give that away?"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ruff: noqa: F401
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
    from neuroprofile.trace import Trace, same_model

# onnxruntime would report to its makers, from a thread that also hangs a forked process as it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Each name is imported on first use, so that a program pays only for what it uses.
_NAMES = {
    "audit.audit": ["Audit"],
    "changes.families": ["Combination", "Perturbation", "Rotation", "Scaling", "Translation"],
    "changes.geometric": ["transform"],
    "changes.photometric": ["Blur", "Brightness", "Contrast", "GaussianNoise", "Jpeg", "Occlusion"],
    "changes.search": ["find_failures"],
    "data.loading": ["load_images"],
    "detectors.error_model": ["ErrorModel"],
    "detectors.histograms": ["ProfileModel"],
    "detectors.monitor": ["Monitor"],
    "models.classifier": ["Classifier"],
    "models.preprocess": ["Preprocess"],
    "stats.effect_sizes": ["cliffs_delta"],
    "stats.two_sample": ["compare"],
    "trace": ["Trace", "same_model"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'neuroprofile' has no attribute {name!r}")
    return getattr(import_module(f"neuroprofile.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
