"""Building and fitting our own networks, by a `training.Recipe`. Any edit of this file trains them anew."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.display import progress
from neuroprofile.models.keras import FusedAdam, keras, tf

# Larger images are averaged down first, or the dense layer would hold hundreds of millions of weights.
LONGEST_SIDE = 48


def build(recipe: Any, image_shape: tuple[int, ...], n_classes: int) -> keras.Model:
    layers, activation = keras.layers, recipe.activation
    last = {"data_format": "channels_last"}  # whatever the user's keras.json says
    stack = [keras.Input(image_shape, name="image")]
    if (shrink := math.ceil(max(image_shape[:2]) / LONGEST_SIDE)) > 1:
        stack.append(layers.AveragePooling2D(shrink, padding="same", name="shrink", **last))
    if recipe.network == "cnn":
        for depth, filters in enumerate((16, 32), start=1):
            named = {"name": f"conv{depth}", **last}
            stack.append(layers.Conv2D(filters, 3, padding="same", activation=activation, **named))
            stack.append(layers.MaxPooling2D(padding="same", name=f"pool{depth}", **last))
    stack.append(layers.Flatten(name="flatten", **last))
    if recipe.network == "mlp":
        stack.append(layers.Dense(256, activation=activation, name="hidden"))
    stack += [layers.Dropout(0.1, name="dropout1"), layers.Dense(recipe.width, activation, name="profile")]
    if recipe.batch_norm:
        stack.append(layers.BatchNormalization(momentum=0.9, name="batch_norm"))
    stack += [layers.Dropout(0.3, name="dropout2"), layers.Dense(n_classes, "softmax", name="head")]
    return keras.Sequential(stack, name=recipe.network)


def fit(recipe: Any, dataset: Dataset, train: Split, test: Split, path: Path) -> pd.DataFrame:
    """Train with Adam and cosine decay, save the network at `path`, and return a row per epoch."""
    keras.utils.set_random_seed(recipe.seed)
    model = build(recipe, dataset.shape, dataset.n_classes)
    generator = np.random.default_rng(recipe.seed)
    orders = [generator.permutation(len(train)) for _ in range(recipe.epochs)]
    shuffled = _batches(train, orders, recipe.batch_size, dataset.input_scale)
    rate = keras.optimizers.schedules.CosineDecay(recipe.learning_rate, len(shuffled))
    # A wrapper is compiled, so that the saved network carries no optimizer.
    learner = keras.Sequential([model])
    learner.compile(FusedAdam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    with progress("training", recipe.epochs, "epochs") as bar:

        def advance(epoch: int, measures: dict[str, float]) -> None:
            bar.set_postfix_str(f"test accuracy {measures['val_accuracy']:.1%}", refresh=False)
            bar.update()

        history = learner.fit(
            shuffled,
            epochs=recipe.epochs,
            steps_per_epoch=len(shuffled) // recipe.epochs,
            shuffle=False,
            validation_data=_batches(test, [np.arange(len(test))], recipe.batch_size, dataset.input_scale),
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=advance)],
            verbose=0,
        )
    model.save(path)
    table = {f"train_{name}": history.history[name] for name in ("loss", "accuracy")}
    table |= {f"test_{name}": history.history[f"val_{name}"] for name in ("loss", "accuracy")}
    return pd.DataFrame({"epoch": range(1, recipe.epochs + 1), **table})


def _batches(split: Split, orders: list[np.ndarray], size: int, scale: float) -> tf.data.Dataset:
    """Passes through a split, end to end and each in its own order, scaled a batch at a time."""
    parts = [order[part] for order in orders for part in batches(order.shape, size)]
    stream = tf.data.Dataset.from_generator(
        lambda: ((split.images[rows].astype(np.float32) * scale, split.labels[rows]) for rows in parts),
        output_signature=(tf.TensorSpec((None, *split.images.shape[1:])), tf.TensorSpec([None], tf.int64)),
    )
    # The tuner sleeps for up to a minute, and the end of a pass waits for it to wake.
    options = tf.data.Options()
    options.autotune.enabled = False
    return stream.apply(tf.data.experimental.assert_cardinality(len(parts))).prefetch(2).with_options(options)
