"""A model's identity, by which a stored detector recognises the model that it was fitted on.

It has the form WEIGHTS-GRAPH:SHAPE;ROW;ROW;ROW, which `trace.same_model` compares. WEIGHTS hashes the weights, the
profile's layer and the preprocessing, and GRAPH hashes a static graph. The rest is the *fingerprint*, which sums up
the outputs on the probe inputs. It notices a change of code that leaves the weights alone.

Identities are stored, so nothing here may change what it computes.
"""

import copy
import hashlib

import numpy as np

from neuroprofile.models.base import Backend
from neuroprofile.models.layouts import probed
from neuroprofile.models.outputs import classifying_output
from neuroprofile.models.preprocessor import Preprocessor
from neuroprofile.models.probe import Shape
from neuroprofile.models.tracing import TracingBackend

NO_FINGERPRINT = ";"  # for a model that takes none of the shapes that were tried
REFUSES_PROBES = ";none"  # for a model that fails on the probe inputs, which need not be tried again
N_PROJECTIONS = 4  # of each probe's scores, onto random directions
RELATIVE_TOLERANCE = 2e-3  # of the scores' norm, for the differences between processors; chosen by trial


def weights_hash(backend: Backend, layer: str | None, preprocess: Preprocessor) -> str:
    """The SHA-256 of the profile's layer, the preprocessing and every weight."""
    settings = sorted(item for item in preprocess.departures().items() if item[0] != "scale")
    digest = hashlib.sha256(repr((layer, preprocess.scale, *settings)).encode())
    for _, weight in backend.weights():
        values = np.ascontiguousarray(weight)
        digest.update(repr(values.shape).encode() + values.tobytes())
    return digest.hexdigest()


def fingerprint(backend: Backend, shapes: list[Shape], output_name: str | None) -> str:
    """The first of `shapes` that the model takes, and then a row for each probe input.

    A row holds a tolerance, the norm of the scores, and their projections.
    """
    if isinstance(backend, TracingBackend):
        return _own_fingerprint(backend, shapes)
    for shape in shapes:
        try:
            # On a copy, since a failed call changes how the backend calls the model from then on.
            _, call = probed(copy.copy(backend), shape)
            output = call.outputs[output_name or classifying_output(call)]
        except ValueError:
            continue
        rounding = max(tensor.rounding for tensor in (output, *call.taps.values()))
        return _written(shape, output.values, rounding)
    return NO_FINGERPRINT


def _own_fingerprint(backend: TracingBackend, shapes: list[Shape]) -> str:
    if not shapes:
        return NO_FINGERPRINT
    logits = backend.probe_logits(shapes[-1])
    # A text has no axes, and an empty shape would mean that there is nothing to compare.
    return REFUSES_PROBES if logits is None else _written(shapes[-1] or (0,), logits, backend.rounding)


def _written(shape: Shape, scores: np.ndarray, rounding: float) -> str:
    """The fingerprint for the `scores` (probes, classes) of probes of this shape."""
    scores = np.nan_to_num(scores.astype(np.float64), posinf=0, neginf=0)
    norms = np.linalg.norm(scores, axis=1)
    directions = np.random.default_rng(0).uniform(-1, 1, (scores.shape[1], N_PROJECTIONS))
    tolerances = 1e-6 + (RELATIVE_TOLERANCE + 10 * rounding) * norms
    rows = np.column_stack([tolerances, norms, scores @ directions])
    written_rows = [",".join(f"{value:.5g}" for value in row) for row in rows]
    return ";".join(["x".join(map(str, shape)), *written_rows])
