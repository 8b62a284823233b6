"""Suites of formats 1 and 3, converted to the arrays of format 4. Format 2 was never released."""

from collections.abc import Mapping

import numpy as np


def to_current(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays of a stored suite of any version, as the current version has them.

    Format 1 has no preprocessing but its input scale, and knows neither the model nor the files. Both older
    formats hold only images.
    """
    defaults = {
        "kind": np.array("images"),
        "preprocess": np.array("{}"),
        "identity": np.array(""),
        "files": np.full(len(stored["source"]), ""),
    }
    return defaults | dict(stored)
