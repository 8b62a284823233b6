"""Error models of formats 1 and 3, converted to format 4. Format 2 was never released, and is read like 1."""

from collections.abc import Callable, Mapping

import numpy as np
from scipy.special import ndtri

_UNKNOWN_LABEL = -2  # as format 4 defines it


def to_current(
    stored: Mapping[str, np.ndarray], held_out_labels: Callable[[], np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """The arrays of a stored error model of any version, as the current version has them. Its risks stay the same.

    `held_out_labels` gives the labels that format 3 lacks, where a folder has them in another file.
    """
    arrays = dict(stored)
    if arrays["format_version"] < 3:
        n_held_out = len(arrays["record_risks"])
        rows = np.arange(n_held_out)
        arrays |= {
            # These files have the distance's mean and deviation for every layer. The penultimate layer's come last.
            "usual": np.array([arrays["record_usual"][-1], arrays["record_spread"][-1]]),
            # They have no input's own unfamiliarity. It is standardised, so normal quantiles stand in.
            "record_unfamiliarity": ndtri((rows + 0.5) / n_held_out),
            # Nor have they the held-out predictions, without which there is no watch.
            "record_predictions": rows[:0],
            "record_groups": rows,
            "record_reach": np.zeros(2),
            "stranger_weights": np.empty(0),
        }
    if arrays["format_version"] < 4:
        arrays["record_labels"] = _labels(
            arrays["record_predictions"], arrays["record_wrong"], held_out_labels
        )
    # A file of format 1 has no regression for out-of-distribution inputs, even if it was saved again in a later format.
    if not arrays["stranger_weights"].size:
        arrays["stranger_weights"] = np.array(
            [-100.0]
        )  # an intercept that always gives the least probability
    return arrays


def _labels(
    predictions: np.ndarray, wrong: np.ndarray, held_out_labels: Callable[[], np.ndarray] | None
) -> np.ndarray:
    """Without `held_out_labels`, only a correct prediction tells its label."""
    if not predictions.size:
        return np.full(len(wrong), _UNKNOWN_LABEL)
    return held_out_labels() if held_out_labels else np.where(wrong, _UNKNOWN_LABEL, predictions)
