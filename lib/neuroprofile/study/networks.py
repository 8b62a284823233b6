"""Building and training the study's own Keras networks.

The text of this file is hashed into the key of every cached network (see `training.cache_key`). After any edit of it,
networks are therefore trained again.
"""

import math
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.display import progress
from neuroprofile.models.keras import FusedAdam, keras, tf
from neuroprofile.study.recipe import Recipe

# In pixels. Larger images are averaged down first, or the dense layer would hold hundreds of millions of weights.
LONGEST_SIDE = 48


def build(recipe: Recipe, image_shape: tuple[int, ...], n_classes: int) -> keras.Model:
    """An untrained network for images of the shape (height, width, channels).

    A "cnn" starts with two blocks of convolution and pooling, and an "mlp" with one dense layer. Every network ends
    with the dense layer "profile", whose activations the study examines, and a softmax head. The sizes of the other
    layers and the dropout rates are our own choice.
    """
    layers = keras.layers
    activation = recipe.activation
    channels_last = {"data_format": "channels_last"}  # whatever the user's keras.json says

    stack = [keras.Input(image_shape, name="image")]
    shrink_factor = math.ceil(max(image_shape[:2]) / LONGEST_SIDE)
    if shrink_factor > 1:
        stack.append(layers.AveragePooling2D(shrink_factor, padding="same", name="shrink", **channels_last))
    if recipe.network == "cnn":
        for block, filters in enumerate((16, 32), start=1):
            stack += [
                layers.Conv2D(
                    filters, 3, padding="same", activation=activation, name=f"conv{block}", **channels_last
                ),
                layers.MaxPooling2D(padding="same", name=f"pool{block}", **channels_last),
            ]
    stack.append(layers.Flatten(name="flatten", **channels_last))
    if recipe.network == "mlp":
        stack.append(layers.Dense(256, activation=activation, name="hidden"))

    stack.append(layers.Dropout(0.1, name="dropout1"))
    stack.append(layers.Dense(recipe.width, activation=activation, name="profile"))
    if recipe.batch_norm:
        stack.append(layers.BatchNormalization(momentum=0.9, name="batch_norm"))
    stack.append(layers.Dropout(0.3, name="dropout2"))
    stack.append(layers.Dense(n_classes, activation="softmax", name="head"))
    return keras.Sequential(stack, name=recipe.network)


def fit(recipe: Recipe, dataset: Dataset, train: Split, test: Split, path: Path) -> pd.DataFrame:
    """Train a network with Adam and a cosine decay of the learning rate, and save it at `path`.

    Returns:
        A row for each "epoch", with "train_loss", "train_accuracy", "test_loss" and "test_accuracy".
    """
    keras.utils.set_random_seed(recipe.seed)
    model = build(recipe, dataset.shape, dataset.n_classes)
    generator = np.random.default_rng(recipe.seed)
    epoch_orders = [generator.permutation(len(train)) for _ in range(recipe.epochs)]
    train_batches = _batches(train, epoch_orders, recipe.batch_size, dataset.input_scale)
    test_batches = _batches(test, [np.arange(len(test))], recipe.batch_size, dataset.input_scale)

    n_steps = len(train_batches)
    learning_rate = keras.optimizers.schedules.CosineDecay(recipe.learning_rate, n_steps)
    # Only a wrapper is compiled, so that the saved network carries no optimizer.
    wrapper = keras.Sequential([model])
    wrapper.compile(FusedAdam(learning_rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    with progress("training", recipe.epochs, "epochs") as bar:

        def show_progress(epoch: int, metrics: dict[str, float]) -> None:
            bar.set_postfix_str(f"test accuracy {metrics['val_accuracy']:.1%}", refresh=False)
            bar.update()

        history = wrapper.fit(
            train_batches,
            epochs=recipe.epochs,
            steps_per_epoch=n_steps // recipe.epochs,
            shuffle=False,
            validation_data=test_batches,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=show_progress)],
            verbose=0,
        ).history
    model.save(path)
    return pd.DataFrame(
        {
            "epoch": range(1, recipe.epochs + 1),
            "train_loss": history["loss"],
            "train_accuracy": history["accuracy"],
            "test_loss": history["val_loss"],
            "test_accuracy": history["val_accuracy"],
        }
    )


def _batches(split: Split, orders: list[np.ndarray], batch_size: int, scale: float) -> tf.data.Dataset:
    """One stream of (images, labels) that passes through the split once for each order of its rows.

    Pixels are multiplied by `scale` one batch at a time, so that the split is never held whole as floats.
    """
    batch_rows = [order[part] for order in orders for part in batches(order.shape, batch_size)]
    image_spec = tf.TensorSpec((None, *split.images.shape[1:]))
    label_spec = tf.TensorSpec([None], tf.int64)
    stream = tf.data.Dataset.from_generator(
        lambda: ((split.images[rows].astype(np.float32) * scale, split.labels[rows]) for rows in batch_rows),
        output_signature=(image_spec, label_spec),
    )
    stream = stream.apply(tf.data.experimental.assert_cardinality(len(batch_rows)))
    # TensorFlow's autotuner sleeps for up to a minute, and the end of a pass waits for it to wake.
    options = tf.data.Options()
    options.autotune.enabled = False
    return stream.prefetch(2).with_options(options)
