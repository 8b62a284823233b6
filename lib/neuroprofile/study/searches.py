"""The families that a run searches, and the tables made of what they find."""

import math
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.metamorphic.affine import Change
from neuroprofile.metamorphic.families import PARAMETERS, Family
from neuroprofile.metamorphic.pixel_changes import GradientAttack
from neuroprofile.network.classifier import Classifier
from neuroprofile.network.gradients import loss_gradient
from neuroprofile.seeds import sample_rows
from neuroprofile.study.stage import Stage

_ATTACK_STRENGTHS = 8
# Changed images are held in memory as float32, several sets at a time.
_MOST_PIXEL_VALUES = 2**25


def affordable(stage: Stage, size: int) -> int:
    """`size`, or with a warning fewer for large images: 222 at 224 x 224 in colour."""
    most = max(10, _MOST_PIXEL_VALUES // math.prod(stage.run.dataset.image_shape))
    if size > most:
        stage.warn(
            "large_images",
            f"These images are large, so notebooks 07 to 09 change at most {most:,} at a time.",
        )
    return min(size, most)


def affordable_rows(stage: Stage, rows: np.ndarray, size: int | None, use: str) -> np.ndarray:
    """A seeded sample of `rows`: `size` of them, or all if that is None, as far as memory allows."""
    return sample_rows(
        rows, affordable(stage, len(rows) if size is None else min(size, len(rows))), stage.seed(use)
    )


def attacks(stage: Stage, net: Classifier) -> dict[str, Family]:
    dataset, settings = stage.run.dataset, stage.settings
    if (gradient := loss_gradient(net, tuple(dataset.image_shape))) is None:
        stage.warn("no_gradient", "FGSM and PGD are left out: no gradient reaches this model's input.")
        return {}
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
    return (
        f"{case.strength:.3g}"
        if change == Change()
        else str(change).replace("; ", "\n").replace("scale ", "x")
    )
