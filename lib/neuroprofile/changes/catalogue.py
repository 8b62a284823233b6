"""The families that a study searches, each made to suit the images and the bounds at hand."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from neuroprofile.changes import photometric
from neuroprofile.changes.families import Combination, Family, Ladder, Rotation, Scaling, Translation
from neuroprofile.changes.photometric import Blur, Brightness, Contrast, GaussianNoise, Jpeg, Occlusion
from neuroprofile.data.dataset import Dataset
from neuroprofile.models.base import Gradient
from neuroprofile.models.classifier import Classifier, loss_gradient


@dataclass(frozen=True)
class Scope:
    """What a family is made for. `bounds` has the settings as attributes, and `seed` gives one for each use."""

    net: Classifier
    dataset: Dataset
    bounds: Any
    seed: Callable[[str], int]

    @cached_property
    def gradient(self) -> Gradient | None:
        return loss_gradient(self.net, self.dataset.shape)

    def in_range(self, kind: Callable[..., Family], limit: float | None, **options: Any) -> Family:
        """A family that keeps to the data's range of values."""
        low, high, _ = self.dataset.values
        return kind(limit=limit, pixel_range=(low, high) if high > low else None, **options)

    def ladder(
        self, change: Callable[..., np.ndarray], most: float, count: int, unit: str, **options: Any
    ) -> Ladder:
        """`count` even strengths up to `most`, of a `change` that takes the data's range as `values`."""
        change = partial(change, values=self.dataset.values, **options)
        return Ladder(change, most * np.arange(1, count + 1) / count, unit)


# A family is None where the model rules it out.
FAMILIES: dict[str, Callable[[Scope], Family | None]] = {
    "rotation": lambda s: combination(s.bounds).rotation,
    "translation": lambda s: combination(s.bounds).translation,
    "scaling": lambda s: combination(s.bounds).scaling,
    "combination": lambda s: combination(s.bounds, budget=s.bounds.search_budget, seed=s.seed("combination")),
    "blur": lambda s: s.in_range(Blur, s.bounds.max_blur),
    "noise": lambda s: s.in_range(GaussianNoise, s.bounds.max_noise, seed=s.seed("noisy")),
    "brightness": lambda s: s.in_range(Brightness, s.bounds.max_brightness),
    "contrast": lambda s: s.in_range(Contrast, s.bounds.max_contrast),
    "jpeg": lambda s: s.in_range(Jpeg, s.bounds.max_jpeg),
    "occlusion": lambda s: s.in_range(Occlusion, s.bounds.max_occlusion, seed=s.seed("occlusion")),
    "pixel_noise": lambda s: _pixel_noise(s),
    "fgsm": lambda s: _attack(s, steps=1),
    "pgd": lambda s: _attack(s, steps=s.bounds.attack_steps),
    "blur_control": lambda s: Ladder(
        photometric.there_and_back, combination(s.bounds).rotation.angles(), Rotation.unit
    ),
}
# What a camera does to a picture, at the usual bounds. The error model learns from these.
NATURAL: dict[str, Family] = {
    "rotation": Rotation(),
    "translation": Translation(),
    "scaling": Scaling(),
    "blur": Blur(),
    "noise": GaussianNoise(),
    "brightness": Brightness(),
    "contrast": Contrast(),
    "jpeg": Jpeg(),
    "occlusion": Occlusion(),
}
GEOMETRIC = ("rotation", "translation", "scaling", "combination")
ATTACKS = ("fgsm", "pgd")
CONTROL = "blur_control"


def combination(bounds: Any, **sampling: int) -> Combination:
    """The three geometric families, within the settings that are the attributes of `bounds`."""
    return Combination(
        rotation=Rotation(limit=bounds.max_rotation, step=min(1, bounds.max_rotation)),
        translation=Translation(limit=bounds.max_shift),
        scaling=Scaling(low=bounds.min_scale, high=bounds.max_scale),
        **sampling,
    )


def _pixel_noise(scope: Scope) -> Family:
    most = scope.bounds.max_pixel_noise * math.sqrt(math.prod(scope.dataset.shape))
    unit = "L2 norm (pixel range = 1)"
    return scope.ladder(photometric.pixel_noise, most, 10, unit, seed=scope.seed("pixel noise"))


def _attack(scope: Scope, steps: int) -> Family | None:
    if scope.gradient is None:
        return None
    most, unit = scope.bounds.max_attack, "largest pixel change (range = 1)"
    return scope.ladder(photometric.attack, most, 8, unit, gradient=scope.gradient, steps=steps)
