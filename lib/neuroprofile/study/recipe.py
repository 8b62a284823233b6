"""The settings of one of the study's own networks."""

from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A network's architecture and how to train it. All fields but `seed` are the run's settings of the same names."""

    network: str  # such as "cnn" or "mlp"
    width: int  # neurons in the last hidden layer
    activation: str
    batch_norm: bool
    epochs: int
    batch_size: int
    learning_rate: float  # at the start of training
    seed: int  # of the initial weights, the dropout and the order of the images

    @classmethod
    def of(cls, settings: Any, *, seed: int) -> Self:
        """The recipe that a run's settings describe."""
        names = [field.name for field in fields(cls) if field.name != "seed"]
        return cls(seed=seed, **{name: getattr(settings, name) for name in names})
