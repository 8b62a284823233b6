"""The built-in families of image transformations by name, at their default bounds or at those of the settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from neuroprofile.changes.families import Family, StrengthFamily
from neuroprofile.data.dataset import Dataset
from neuroprofile.images import attacks
from neuroprofile.images.corruptions import (
    Blur,
    Brightness,
    Contrast,
    Corruption,
    GaussianNoise,
    Jpeg,
    Occlusion,
)
from neuroprofile.images.geometric import Combination, Rotation, Scaling, Translation
from neuroprofile.models.base import Gradient
from neuroprofile.models.classifier import Classifier, loss_gradient

# What a camera may do to a picture, at the default bounds. An audit tries these, and the error model learns from them.
DEFAULT_FAMILIES: dict[str, Family] = {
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


@dataclass(frozen=True)
class FamilyContext:
    """What a family is built for.

    Attributes:
        net: the model, which an attack needs.
        dataset: the images' shape and range of values.
        settings: those of a run or an audit, as attributes. They have the bounds, such as `max_blur`.
        seed: gives the seed for a named use.
    """

    net: Classifier
    dataset: Dataset
    settings: Any
    seed: Callable[[str], int]

    @cached_property
    def gradient(self) -> Gradient | None:
        return loss_gradient(self.net, self.dataset.shape)

    def corruption(self, kind: type[Corruption], limit: float | None, **options: Any) -> Family:
        """A corruption that keeps to the data set's range of values."""
        values = self.dataset.values
        return kind(
            limit=limit, pixel_range=(values.low, values.high) if values.span > 0 else None, **options
        )

    def evenly_spaced(
        self, function: Callable[..., np.ndarray], limit: float, count: int, unit: str, **options: Any
    ) -> StrengthFamily:
        """The family of `function(batch, strength, values=..., **options)`, at `count` strengths up to `limit`."""
        strengths = limit * np.arange(1, count + 1) / count
        return StrengthFamily(partial(function, values=self.dataset.values, **options), strengths, unit)


def combination(settings: Any, **sampling: int) -> Combination:
    """The three geometric families within the bounds of `settings`. `sampling` may give the budget and the seed."""
    return Combination(
        rotation=Rotation(limit=settings.max_rotation, step=min(1, settings.max_rotation)),
        translation=Translation(limit=settings.max_shift),
        scaling=Scaling(low=settings.min_scale, high=settings.max_scale),
        **sampling,
    )


def _pixel_noise(context: FamilyContext) -> Family:
    # The setting is a root mean square, and the strength an L2 norm.
    limit = context.settings.max_pixel_noise * math.sqrt(math.prod(context.dataset.shape))
    seed = context.seed("pixel noise")
    return context.evenly_spaced(attacks.pixel_noise, limit, 10, "L2 norm (pixel range = 1)", seed=seed)


def _attack(context: FamilyContext, steps: int) -> Family | None:
    if context.gradient is None:
        return None
    unit = "largest pixel change (range = 1)"
    limit = context.settings.max_attack
    return context.evenly_spaced(attacks.attack, limit, 8, unit, gradient=context.gradient, steps=steps)


# How to build each family that the study searches. The result is None where the model rules the family out.
FAMILIES: dict[str, Callable[[FamilyContext], Family | None]] = {
    "rotation": lambda context: combination(context.settings).rotation,
    "translation": lambda context: combination(context.settings).translation,
    "scaling": lambda context: combination(context.settings).scaling,
    "combination": lambda context: combination(
        context.settings, budget=context.settings.search_budget, seed=context.seed("combination")
    ),
    "blur": lambda context: context.corruption(Blur, context.settings.max_blur),
    "noise": lambda context: context.corruption(
        GaussianNoise, context.settings.max_noise, seed=context.seed("noisy")
    ),
    "brightness": lambda context: context.corruption(Brightness, context.settings.max_brightness),
    "contrast": lambda context: context.corruption(Contrast, context.settings.max_contrast),
    "jpeg": lambda context: context.corruption(Jpeg, context.settings.max_jpeg),
    "occlusion": lambda context: context.corruption(
        Occlusion, context.settings.max_occlusion, seed=context.seed("occlusion")
    ),
    "pixel_noise": _pixel_noise,
    "fgsm": lambda context: _attack(context, steps=1),
    "pgd": lambda context: _attack(context, steps=context.settings.attack_steps),
    CONTROL: lambda context: StrengthFamily(
        attacks.rotated_and_back, combination(context.settings).rotation.angles(), Rotation.unit
    ),
}
