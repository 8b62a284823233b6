"""Converts the arrays of a stored `Monitor`, of any format version, to those of the current version.

| Version | What it added |
|---|---|
| 1 | The model of the penultimate layer. Early files have `n_classes` in place of `signature`. |
| 2 | The models of earlier layers. |
| 3 | Prototypes, tuned weights, and a calibration for test-time augmentation. |
"""

import json
import re
from collections.abc import Mapping

import numpy as np

# The name of a class's mean profile in any layer, such as "mean_3" or "layer_0_mean_3".
_CLASS_MEAN = re.compile(r"(layer_\d+_)?mean_\d+")


def to_current(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays that the current version would have stored for the same monitor. `stored` is left as it is."""
    arrays = dict(stored)

    if "signature" not in arrays:
        unknown_identity = ""
        signature = [unknown_identity, len(arrays["rest"]), int(arrays["n_classes"]), {}]
        arrays["signature"] = np.array(json.dumps(signature))

    if arrays["format_version"] == 2:
        # Version 2 had two calibrations: "held" for the penultimate layer alone, and "layers_held" for all layers.
        for name in ("held_scores", "held_classes"):
            arrays.pop(name, None)
            if f"layers_{name}" in arrays:
                arrays[name] = arrays.pop(f"layers_{name}")

    # Only tuned weights use the prototypes, so the class mean can stand in for those that are missing.
    arrays.setdefault("weights", np.empty(0))
    for name in filter(_CLASS_MEAN.fullmatch, stored):
        arrays.setdefault(name.replace("mean", "prototypes"), stored[name][None])
    return arrays
