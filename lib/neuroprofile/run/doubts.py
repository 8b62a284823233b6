"""What looks wrong with a run's model and images, without being provably so."""

from collections.abc import Iterator

import numpy as np
from scipy.special import log_softmax

from neuroprofile.arrays import ValueRange
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.models.classifier import Classifier
from neuroprofile.seeds import sample_rows

_SCALES = {"1": 1.0, "1/255": 1 / 255, "255": 255.0}


def doubts(dataset: Dataset, train: Split, test: Split, net: Classifier | None, seed: int) -> Iterator[str]:
    trained_on, tested_on = dataset.values, ValueRange.of(test.images)
    if not 0.1 < tested_on.span / trained_on.span < 10:
        yield (
            f"Training pixels run from {trained_on.low:g} to {trained_on.high:g}, but test pixels from "
            f"{tested_on.low:g} to {tested_on.high:g}. Were the two sets saved on the same scale?"
        )
    if misplaced := [(k, n) for k, n in enumerate(dataset.class_names) if n.isdigit() and int(n) != k]:
        yield (
            f"The class named {misplaced[-1][1]} is output {misplaced[-1][0]}: names are sorted as text, as Keras "
            "sorts them. If the model or the test labels count differently, give the order with --classes."
        )
    if net is None:
        return
    rows = sample_rows(np.arange(len(train.labels)), 512, seed)
    images, labels = train.images[rows].astype(np.float32), train.labels[rows]

    def fit(net: Classifier, scale: float) -> tuple[float, float]:
        """Loss tells scales apart where accuracy barely moves."""
        try:
            trace = net.trace(images * (scale / net.input_scale))
        except ValueError:  # the logits overflowed
            return np.inf, 0.0
        loss = -log_softmax(trace.logits, axis=1)[np.arange(len(labels)), labels].mean()
        return float(loss), float((trace.predictions == labels).mean())

    loss, accuracy = fit(net, net.input_scale)
    others = {text: fit(net, scale) for text, scale in _SCALES.items()}
    best = min(others, key=lambda text: others[text])
    # A larger scale always lowers the loss of a model that makes no errors, so it must also fix some.
    gain = others[best][1] - accuracy
    if others[best][0] < 0.8 * loss and (gain > 0.01 or (gain >= -0.05 and _SCALES[best] < net.input_scale)):
        yield (
            f"--input-scale {best} fits this model better than {net.input_scale:g}: on {len(rows)} training "
            f"images, accuracy is {others[best][1]:.1%} against {accuracy:.1%}, and loss {others[best][0]:.3g} "
            f"against {loss:.3g}."
        )
    elif accuracy < 1.2 / dataset.n_classes:
        yield (
            f"The model gets only {accuracy:.0%} of {len(rows)} training images right, which is about chance. Are "
            "the classes in the order of its outputs (--classes), and the pixels on its scale (--input-scale)?"
        )
