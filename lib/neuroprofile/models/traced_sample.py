"""The sample on which the input checks try a model."""

from dataclasses import dataclass
from typing import Self

from neuroprofile.data.dataset import Split
from neuroprofile.data.label_checks import Weights
from neuroprofile.models.classifier import Classifier
from neuroprofile.trace import Trace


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
