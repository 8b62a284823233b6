"""What the two regressions learn from, which depends on the kind of input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuroprofile.detectors.error_model.regression import OOD_WEIGHT

Columns = np.ndarray | slice


class RegressionOptions(NamedTuple):
    """By default, both regressions use all features and all examples. A feature that is left out gets the weight 0.

    Attributes:
        left_out_of_errors: the names of the features that the error regression does not use.
        ood_features: the out-of-distribution (OOD) regression uses the features whose names end in one of these, or
            all features if it is None.
        ood_against_copies: whether transformed copies are among its in-distribution examples, beside the clean ones.
        ood_weight: the total sample weight of its OOD examples, which sets its prior odds.
    """

    left_out_of_errors: tuple[str, ...] = ()
    ood_features: tuple[str, ...] | None = None
    ood_against_copies: bool = True
    ood_weight: float = OOD_WEIGHT

    def error_columns(self, names: Sequence[str]) -> Columns:
        """Which of the features with these names the error regression uses."""
        if not self.left_out_of_errors:
            return slice(None)
        return np.flatnonzero(~np.isin(names, self.left_out_of_errors))

    def ood_columns(self, names: Sequence[str]) -> Columns:
        """Which of the features with these names the OOD regression uses."""
        if self.ood_features is None:
            return slice(None)
        return np.flatnonzero([name.endswith(self.ood_features) for name in names])


# Chosen on the design data of benchmarks/text.py.
FOR_TEXT = RegressionOptions(
    # The LDA learns the held-out texts' own vocabulary, and misleads on texts from another source.
    left_out_of_errors=("lda_log_odds",),
    # Earlier layers tell made-up texts by their spelling and grammar. That flags harmless typos, and misses a fluent
    # query on an unknown topic.
    ood_features=("predicted_logit", "penultimate_mahalanobis"),
    # A short text with typos lies as far from its class as such a query does.
    ood_against_copies=False,
    # Real out-of-scope queries lie nearer to the classes than the made-up texts do.
    ood_weight=2 * OOD_WEIGHT,
)

# Unlike pixels, rows have no bounds, and a ReLU network grows ever more confident as their values grow (Hein,
# Andriushchenko and Bitterwolf, 2019). A regression that also used the logits could call such a row ordinary.
FOR_ROWS = RegressionOptions(ood_features=("_mahalanobis",))

_BY_KIND = {"text": FOR_TEXT, "rows": FOR_ROWS, "traces": FOR_ROWS}


def options_for(kind_name: str) -> RegressionOptions:
    return _BY_KIND.get(kind_name, RegressionOptions())


def for_all_features(weights: np.ndarray, columns: Columns, n_features: int) -> np.ndarray:
    """The weights of a regression on some `columns` of the features, with 0 for each of the others."""
    slopes = np.zeros(n_features)
    slopes[columns] = weights[1:]
    return np.append(weights[0], slopes)
