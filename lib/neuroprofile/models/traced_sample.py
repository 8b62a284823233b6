"""The sample on which the input checks try a model."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from neuroprofile.data.dataset import Split
from neuroprofile.data.label_checks import Failure, Weights, check_labels
from neuroprofile.models.classifier import Classifier, has_sigmoids
from neuroprofile.trace import Trace

# Sigmoids that were trained on one label for each input seldom give an input two.
MAX_MULTI_LABEL_SHARE = 0.1


@dataclass(frozen=True)
class TracedSample:
    """A stratified sample of a labelled set, with the model's trace of it."""

    net: Classifier
    split: Split
    weights: Weights
    trace: Trace

    @classmethod
    def draw(cls, net: Classifier, labelled: Split, *, size: int, seed: int) -> Self:
        split = labelled.evenly_by_class(size, seed)
        weights = Weights.of(split.labels, labelled.labels)
        return cls(net=net, split=split, weights=weights, trace=net.trace(split.images))

    def check_sigmoids(self) -> Failure | None:
        """Fail if the model gives many inputs several labels."""
        multi_label_share = np.mean((self.trace.logits > 0).sum(axis=1) > 1)
        if multi_label_share <= MAX_MULTI_LABEL_SHARE or not has_sigmoids(
            self.net, self.split.images.shape[1:]
        ):
            return None
        return Failure(
            "sigmoids",
            f"The model has independent sigmoids, and predicts several labels for {multi_label_share:.0%} "
            "of the inputs. A multi-label model cannot be evaluated against one label for each input.",
        )

    def check_labels(
        self, class_names: list[str], label_offset: int | None, usual_accuracy: float | None
    ) -> Failure | None:
        """`label_checks.check_labels`, on this sample."""
        return check_labels(
            self.trace.predictions, self.split.labels, self.weights, class_names, label_offset, usual_accuracy
        )
