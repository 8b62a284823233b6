"""The families that a run searches, and the tables made of what they find."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.metamorphic.affine import Change
from neuroprofile.metamorphic.families import PARAMETERS, Family
from neuroprofile.metamorphic.pixel_changes import GradientAttack
from neuroprofile.network.classifier import Classifier
from neuroprofile.network.gradients import loss_gradient
from neuroprofile.study.run import Dataset

_ATTACK_STRENGTHS = 8
# Changed images are held in memory as float32, several sets at a time.
_MOST_PIXEL_VALUES = 2**25


def affordable(size: int | None, dataset: Dataset) -> int:
    """`size`, or fewer for large images: 42,799 at 28 x 28, and 222 at 224 x 224 in colour."""
    most = max(10, _MOST_PIXEL_VALUES // math.prod(dataset.image_shape))
    return min(size or most, most)


def attacks(settings: Mapping[str, Any], net: Classifier, dataset: Dataset) -> dict[str, Family]:
    gradient = loss_gradient(net, tuple(dataset.image_shape))
    strengths = settings["max_attack"] * np.arange(1, _ATTACK_STRENGTHS + 1) / _ATTACK_STRENGTHS
    steps = {"fgsm": 1, "pgd": settings["attack_steps"]}
    return {name: GradientAttack(gradient, strengths, dataset.values, count) for name, count in steps.items()}


def failure_curves(failures: pd.DataFrame, labels: np.ndarray, strengths: np.ndarray) -> pd.DataFrame:
    """The share of images that fail at or under each strength: by class, and as class -1 for all."""
    levels = np.unique(np.append(np.abs(strengths), 0))
    tables = []
    for k in (-1, *np.unique(labels)):
        own, n = (
            (failures, len(labels)) if k < 0 else (failures[failures.label == k], int((labels == k).sum()))
        )
        failed = np.searchsorted(np.sort(own.strength.abs()), levels, side="right")
        tables.append(
            pd.DataFrame({"class": k, "strength": levels, "n": n, "failure_rate": failed / max(1, n)})
        )
    return pd.concat(tables, ignore_index=True)


def change_text(case: Any) -> str:
    """A row's change in a few short lines, to go under its picture."""
    change = Change(*(getattr(case, name) for name in PARAMETERS))
    return f"{case.strength:.3g}" if change == Change() else str(change).replace("; ", "\n")
