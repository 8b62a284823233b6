"""When a neural network gets an input wrong, did its inner activity give that away?"""

import os
from typing import TYPE_CHECKING

from neuroprofile.lazy import lazy_exports

# ruff: noqa: F401
if TYPE_CHECKING:
    from neuroprofile.audit.audit import Audit
    from neuroprofile.changes.families import Perturbation
    from neuroprofile.changes.search import find_failures
    from neuroprofile.cli.folders import show_explorer
    from neuroprofile.detectors.error_model.model import ErrorModel
    from neuroprofile.detectors.histograms import ProfileModel
    from neuroprofile.detectors.monitor import Monitor
    from neuroprofile.images.corruptions import Blur, Brightness, Contrast, GaussianNoise, Jpeg, Occlusion
    from neuroprofile.images.geometric import Combination, Rotation, Scaling, Translation
    from neuroprofile.images.preprocess import Preprocess
    from neuroprofile.images.reading.loading import load_images
    from neuroprofile.images.resampling import transform
    from neuroprofile.models.classifier import Classifier
    from neuroprofile.notebook import stop_at_errors
    from neuroprofile.stats.effect_sizes import cliffs_delta
    from neuroprofile.stats.two_sample import compare
    from neuroprofile.text.transformations import (
        DroppedLetters,
        LetterCase,
        NeutralPhrases,
        Punctuation,
        SwappedLetters,
        Typos,
    )
    from neuroprofile.trace import Trace, same_model

# onnxruntime would report to its makers, from a thread that also hangs a forked process as it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__getattr__, __dir__, __all__ = lazy_exports(__name__)
