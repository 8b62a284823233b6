"""The one interface of all detectors."""

from typing import Any, Protocol, Self

import numpy as np

from neuroprofile.trace import Trace

# The score of an input predicted as a class that training never showed: finite, and above any other.
UNSEEN = float(np.finfo(np.float32).max)


class Detector(Protocol):
    def fit(self, trace: Trace, labels: Any) -> Self:
        """Learn from training inputs under their labels, which are output indices."""

    def score(self, trace: Trace) -> np.ndarray:
        """(inputs,) finite scores, higher for the more suspect."""
