"""Our networks: the small CNN of the study, and its variants."""

import math
from dataclasses import dataclass

from neuroprofile.network.backend import keras

# Larger images are averaged down first, or the dense layer would hold hundreds of millions of weights.
LONGEST_SIDE = 48


@dataclass(frozen=True, kw_only=True)
class Architecture:
    network: str = "cnn"
    width: int = 1024
    activation: str = "relu"
    batch_norm: bool = False

    def build(self, image_shape: tuple[int, ...], n_classes: int) -> keras.Model:
        layers = keras.layers
        stack = [keras.Input(image_shape, name="image")]
        if (shrink := math.ceil(max(image_shape[:2]) / LONGEST_SIDE)) > 1:
            stack.append(layers.AveragePooling2D(shrink, padding="same", name="shrink"))
        if self.network == "cnn":
            for depth, filters in enumerate((16, 32), start=1):
                stack += [
                    layers.Conv2D(
                        filters, 3, padding="same", activation=self.activation, name=f"conv{depth}"
                    ),
                    layers.MaxPooling2D(padding="same", name=f"pool{depth}"),
                ]
        stack.append(layers.Flatten(name="flatten"))
        if self.network == "mlp":
            stack.append(layers.Dense(256, activation=self.activation, name="hidden"))
        stack += [
            layers.Dropout(0.1, name="dropout1"),
            layers.Dense(self.width, activation=self.activation, name="profile"),
        ]
        if self.batch_norm:
            stack.append(layers.BatchNormalization(momentum=0.9, name="batch_norm"))
        stack += [
            layers.Dropout(0.3, name="dropout2"),
            layers.Dense(n_classes, activation="softmax", name="head"),
        ]
        return keras.Sequential(stack, name=self.network)
