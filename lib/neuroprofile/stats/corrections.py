"""P-values adjusted for testing every class. NaN marks a test that could not be made, and stays NaN."""

from typing import Any

import numpy as np
from scipy.stats import false_discovery_control


def bonferroni(p: Any) -> np.ndarray:
    """Each p times the number of planned tests, made or not, and at most 1."""
    values = _as_p_values(p)
    return np.minimum(values * len(values), 1.0)


def benjamini_hochberg(p: Any) -> np.ndarray:
    """Adjusted for the false discovery rate among the tests that were made."""
    adjusted = _as_p_values(p)
    if (made := ~np.isnan(adjusted)).any():
        adjusted[made] = false_discovery_control(adjusted[made])
    return adjusted


def _as_p_values(p: Any) -> np.ndarray:
    values = np.array(p, dtype=np.float64)
    if values.ndim != 1 or ((values < 0) | (values > 1)).any():
        raise ValueError("P-values must be a flat list of numbers from 0 to 1, with NaN for a missing test.")
    return values
