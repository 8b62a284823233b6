"""Error models of format 1, converted to the arrays of format 3. Format 2 was never released, and is read like 1."""

from collections.abc import Mapping

import numpy as np
from scipy.special import ndtri


def to_current(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays of a stored error model of any version, as the current version has them. Its risks stay the same."""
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
    # Such a file has no regression for out-of-distribution inputs, even if it was saved again as format 3.
    if not arrays["stranger_weights"].size:
        arrays["stranger_weights"] = np.array(
            [-100.0]
        )  # an intercept that always gives the least probability
    return arrays
