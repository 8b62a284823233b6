"""What needs the gradients of a Keras model: attacks on its input, and fine-tuning of its weights."""

from collections.abc import Callable

import numpy as np

from neuroprofile.models.base import Gradient, TrainingBatches
from neuroprofile.models.keras.adam import FusedAdam
from neuroprofile.models.keras.backend import keras, tf
from neuroprofile.models.survey import Shape

FINE_TUNING_RATE = 3e-4


def reach(
    logits_of: Callable[..., tf.Tensor], image_shape: Shape, weights: list[keras.Variable] | None = None
) -> bool:
    """Whether a gradient reaches some of these weights, or else the images."""
    with tf.GradientTape() as tape:
        tape.watch(probe := tf.ones((1, *image_shape)))
        logits = logits_of(probe)
    try:
        return any(
            each is not None for each in tape.gradient(logits, [probe] if weights is None else weights)
        )
    except LookupError:  # an operation on the way has no gradient
        return False


def loss_gradient(logits_of: Callable[..., tf.Tensor], image_shape: Shape) -> Gradient | None:
    """None if no gradient reaches the images, as when the model rounds them to integers."""
    if not reach(logits_of, image_shape):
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

    return gradient


def fine_tune(
    logits_of: Callable[..., tf.Tensor],
    weights: list[keras.Variable],
    image_shape: Shape,
    batches: TrainingBatches,
    steps: int,
) -> None:
    """Adam with cosine decay. Not `Model.fit`, since a user's model need not give its logits as its output."""
    optimizer = FusedAdam(keras.optimizers.schedules.CosineDecay(FINE_TUNING_RATE, steps))
    optimizer.build(weights)

    @tf.function(input_signature=_signature(image_shape), autograph=False)
    def learn(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits_of(images, True))
            )
        optimizer.apply(tape.gradient(loss, weights, unconnected_gradients="zero"), weights)

    for images, labels in batches:
        learn(images, labels)


def _signature(image_shape: Shape) -> list[tf.TensorSpec]:
    return [tf.TensorSpec((None, *image_shape)), tf.TensorSpec((None,), tf.int64)]
