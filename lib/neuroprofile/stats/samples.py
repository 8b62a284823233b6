"""Checked samples, and the samples by class that a table of distances holds."""

from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import as_array, require_finite


def as_sample(values: Any, name: str) -> np.ndarray:
    """`values` as a one-dimensional array of finite floats, which may be empty."""
    sample = np.asarray(as_array(values, name), dtype=np.float64)
    if sample.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {sample.shape}.")
    require_finite(sample, name)
    return sample


def require_columns(table: pd.DataFrame, columns: list[str], name: str) -> None:
    if missing := [column for column in columns if column not in table.columns]:
        raise ValueError(f"The table of {name} lacks these columns: {', '.join(missing)}.")


def samples_by_class(distances: pd.DataFrame, set_name: str, n_classes: int) -> list[np.ndarray]:
    """One set's distances for each predicted class, without the images that were not scored."""
    require_columns(distances, ["set", "prediction", "distance"], "distances")
    rows = distances.loc[distances["set"] == set_name, ["prediction", "distance"]].dropna(subset="distance")
    classes = as_classes(rows["prediction"].to_numpy(dtype=float), n_classes, f"Predictions of {set_name!r}")
    values = as_sample(rows["distance"].to_numpy(dtype=float), f"Distances of {set_name!r}")
    return [values[classes == k] for k in range(n_classes)]


def as_classes(values: Any, n_classes: int, name: str) -> np.ndarray:
    classes = as_sample(values, name)
    if (stray := classes[~np.isin(classes, np.arange(n_classes))]).size:
        raise ValueError(f"{name} must be class numbers from 0 to {n_classes - 1}, but one is {stray[0]:g}.")
    return classes.astype(np.intp)
