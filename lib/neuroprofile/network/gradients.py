"""What needs gradients of a classifier: attacks on its input, and fine-tuning of its weights."""

from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np

from neuroprofile.arrays import batches
from neuroprofile.network.backend import keras, tf
from neuroprofile.network.classifier import Classifier
from neuroprofile.progress import progress

FINE_TUNING_RATE = 3e-4


def loss_gradient(
    net: Classifier, image_shape: tuple[int, ...]
) -> Callable[[np.ndarray, np.ndarray], np.ndarray] | None:
    """A function from images and labels to the direction in which each image's cross-entropy rises.

    None if no gradient reaches the images, as when the model rounds them to integers.
    """
    logits_of = net.logits_function(image_shape)
    with tf.GradientTape() as tape:
        tape.watch(probe := tf.ones((1, *image_shape)))
        logits = logits_of(probe)
    if tape.gradient(logits, probe) is None:
        return None

    @tf.function(input_signature=_signature(image_shape), autograph=False)
    def gradient(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(images)
            logits = logits_of(images)
            own = tf.one_hot(labels, logits.shape[1], True, False)
            # Cross-entropy is the softplus of this. Its gradient points the same way, but underflows when confident.
            odds = tf.reduce_logsumexp(tf.where(own, -np.inf, logits), axis=1) - tf.gather(
                logits, labels, batch_dims=1
            )
        return tape.gradient(odds, images)

    def in_batches(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.concatenate([gradient(images[part], labels[part]) for part in batches(images.shape, 2**18)])

    return in_batches


def fine_tuned(
    load: Callable[[], Classifier],
    image_shape: tuple[int, ...],
    training_batches: Iterable[tuple[np.ndarray, np.ndarray]],
    *,
    steps: int,
    seed: int,
    description: str | None = None,
) -> Classifier:
    """A fresh network from `load`, after `steps` of Adam with cosine decay on (images, labels) batches."""
    keras.utils.set_random_seed(seed)  # before loading, since dropout layers draw their seeds then
    net = load()
    logits_of, weights = net.logits_function(image_shape), net.model.trainable_variables
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(FINE_TUNING_RATE, steps))
    optimizer.build(weights)

    @tf.function(input_signature=_signature(image_shape), autograph=False)
    def learn(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits_of(images, True))
            )
        optimizer.apply(tape.gradient(loss, weights, unconnected_gradients="zero"), weights)

    with progress(description, steps, "steps") as bar:
        for images, labels in islice(training_batches, steps):
            learn(images, labels)
            bar.update()
    return net


def _signature(image_shape: tuple[int, ...]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec((None, *image_shape)), tf.TensorSpec((None,), tf.int64)]
