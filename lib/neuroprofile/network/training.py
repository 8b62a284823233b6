"""Training one of our networks from scratch."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.files import digest, written_whole
from neuroprofile.network.architectures import Architecture
from neuroprofile.network.backend import keras, tf
from neuroprofile.progress import progress

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int = 14
    batch_size: int = 128
    learning_rate: float = 2.5e-3
    input_scale: float = 1.0
    seed: int = 0


def train_network(
    architecture: Architecture,
    recipe: Recipe,
    train: Split,
    test: Split,
    *,
    n_classes: int,
    cache: str | None = None,
) -> tuple[keras.Model, pd.DataFrame]:
    """Train on (images, labels) with Adam and cosine decay. Return the model and a row per epoch.

    `test` is only watched: it selects nothing. A `cache` folder keeps trained networks, and hands one
    back when the data, the arguments and the training code are the same.
    """
    if cache is None:
        return _train(architecture, recipe, train, test, n_classes)
    key = hashlib.sha256(repr((architecture, recipe, n_classes, tf.__version__, keras.__version__)).encode())
    for source in ("architectures.py", "training.py"):
        key.update(digest(Path(__file__).with_name(source)).encode())
    for array in (*train, *test):
        key.update(repr((array.shape, array.dtype)).encode())
        key.update(np.ascontiguousarray(array).data)
    model_file, history_file = (Path(cache, key.hexdigest() + suffix) for suffix in (".keras", ".csv"))
    if not (model_file.exists() and history_file.exists()):
        model, history = _train(architecture, recipe, train, test, n_classes)
        with written_whole(model_file) as model_scratch, written_whole(history_file) as history_scratch:
            model.save(model_scratch)
            history.to_csv(history_scratch, index=False)
    return keras.saving.load_model(model_file), pd.read_csv(history_file)


def _train(
    architecture: Architecture, recipe: Recipe, train: Split, test: Split, n_classes: int
) -> tuple[keras.Model, pd.DataFrame]:
    keras.utils.set_random_seed(recipe.seed)
    images = train[0]
    model = architecture.build(images.shape[1:], n_classes)
    steps = recipe.epochs * math.ceil(len(images) / recipe.batch_size)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(recipe.learning_rate, steps))
    optimizer.build(model.trainable_variables)
    signature = [tf.TensorSpec((None, *images.shape[1:])), tf.TensorSpec((None,), tf.int64)]

    def loss_and_hits(batch: tf.Tensor, truth: tf.Tensor, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        output = model(batch * recipe.input_scale, training=training)
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(truth, output))
        return loss, tf.math.count_nonzero(tf.argmax(output, axis=1) == truth)

    @tf.function(input_signature=signature, autograph=False)
    def learn(batch: tf.Tensor, truth: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss, hits = loss_and_hits(batch, truth, training=True)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss, hits

    watch = tf.function(lambda x, y: loss_and_hits(x, y, False), input_signature=signature, autograph=False)
    generator = np.random.default_rng(recipe.seed)
    history = []
    with progress("training", recipe.epochs * len(images)) as bar:
        for epoch in range(1, recipe.epochs + 1):
            bar.set_description_str(f"training, epoch {epoch}/{recipe.epochs}", refresh=False)
            row: dict[str, float] = {"epoch": epoch}
            passes = (
                ("train", learn, train, generator.permutation(len(images))),
                ("test", watch, test, np.arange(len(test[0]))),
            )
            for name, step, split, order in passes:
                total_loss = total_hits = 0.0
                for batch, truth in _batches(split, order, recipe.batch_size):
                    loss, hits = step(batch, truth)
                    total_loss += float(loss) * len(truth)
                    total_hits += int(hits)
                    bar.update(len(truth) if name == "train" else 0)
                row |= {f"{name}_loss": total_loss / len(order), f"{name}_accuracy": total_hits / len(order)}
            history.append(row)
            bar.set_postfix_str(f"test accuracy {row['test_accuracy']:.1%}", refresh=False)
    return model, pd.DataFrame(history)


def _batches(split: Split, order: np.ndarray, size: int) -> Iterator[Split]:
    for part in batches(order.shape, size):
        yield split[0][order[part]].astype(np.float32), split[1][order[part]].astype(np.int64)
