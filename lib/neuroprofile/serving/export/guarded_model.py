"""The model and its risk as one ONNX file. The graph follows detectors/features.py, and is checked against it."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from onnx import TensorProto, helper, numpy_helper
from scipy.linalg import block_diag

from neuroprofile.arrays import as_many_as_fit, batches, evenly
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.families import REFLECT
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.error_model.features import PROBE_TEMPERATURE
from neuroprofile.detectors.error_model.fitted import Fitted
from neuroprofile.detectors.error_model.regression import MIN_RISK
from neuroprofile.detectors.log_odds import LOG_ODDS_SCALE
from neuroprofile.images.augmentation import augmented
from neuroprofile.images.catalogue import DEFAULT_FAMILIES
from neuroprofile.models.classifier import as_onnx
from neuroprofile.serving.export.file import write_checked
from neuroprofile.serving.export.graph import FLOAT, INT64, Graph
from neuroprofile.serving.scoring import Scorer

FORMAT, FORMAT_VERSION = "neuroprofile guarded model", 1
_TOLERANCES = {"prediction": 0, "risk": 0.002, "unfamiliarity": 0.02}
_CHECKED = (100, 5_000_000)  # the most unchanged images, and pixel values among them; as many are changed


class _AnswersDiffer(ValueError):
    pass


def write(scorer: Scorer, path: Path, *, max_error: float, test: Split, audit_id: str) -> None:
    try:
        _export(scorer, path, max_error, test, audit_id, exact=False)
    except _AnswersDiffer:
        _export(scorer, path, max_error, test, audit_id, exact=True)


def _export(scorer: Scorer, path: Path, max_error: float, test: Split, audit_id: str, exact: bool) -> None:
    errors, dataset = scorer.watchable(), scorer.dataset
    fit, threshold, preprocess = errors.fitted_, errors.threshold(max_error=max_error), scorer.net.preprocess
    are_bytes = dataset.values.whole and 0 <= dataset.values.low <= dataset.values.high <= 255
    images = _to_check_on(test, fit, are_bytes)
    network, plan = as_onnx(scorer.net, dataset.shape)
    graph = Graph(network, exact)
    pixels = graph.at_least_one(graph.Cast("images", to=FLOAT), dataset.shape)
    views = [_viewed(graph, pixels, view, dataset.shape, fit.encoder.kind.fill) for view in fit.augmentations]
    logits, layers = graph.trace(graph.Concat(pixels, *views, axis=0), plan, preprocess)
    by_name = dict(zip([*plan.layers, None], layers, strict=True))
    read = [by_name[name] for name in (*fit.encoder.signature.layers, None)]
    outputs = _scores(graph, logits, read, fit, scorer.tested)
    outputs = {name: (graph.rows_for("images", x), *rest) for name, (x, *rest) in outputs.items()}
    default = numpy_helper.from_array(np.array(threshold, np.float32), "threshold")
    graph.model.graph.initializer.append(default)
    kind = TensorProto.UINT8 if are_bytes else FLOAT
    inputs = [("images", kind, ["n", *dataset.shape]), ("threshold", FLOAT, [])]
    facts = {"classes": dataset.class_names, "threshold": threshold, "max_error": float(max_error)}
    facts |= {name: getattr(preprocess, name) for name in ("crop", "interpolation")}
    facts |= {"resize": preprocess.resize or (None if preprocess.crop else dataset.shape[:2])}
    facts |= {"model": dataset.weights, "audit": audit_id}
    facts |= {"format": FORMAT, "format_version": FORMAT_VERSION}
    model = graph.finished(inputs, outputs)
    helper.set_model_props(model, {name: json.dumps(value) for name, value in facts.items()})
    write_checked(model, path, partial(_require_same, images=images, expected=scorer.table(images)))


def _viewed(graph: Graph, images: str, view: str, shape: tuple[int, ...], fill: Any) -> str:
    """A view only moves whole pixels, so a picture of the pixels' own numbers shows where each comes from."""
    pixels = shape[0] * shape[1]
    numbers = np.arange(pixels, dtype=np.float32).reshape(1, *shape[:2], 1)
    sources = augmented(numbers, view, REFLECT if fill == REFLECT else pixels)[0, ..., 0].astype(int)
    flat = graph.Reshape(images, [-1, pixels, shape[2]])
    flat = flat if fill == REFLECT else graph.Pad(flat, [0, 0, 0, 0, 1, 0], float(fill))
    return graph.Gather(flat, sources, axis=1)


def _scores(g: Graph, logits: str, layers: list[str], fit: Fitted, tested: np.ndarray) -> dict[str, Any]:
    """From the trace of the images and then of each view of them, to the file's outputs."""
    embeddings, probes, n_classes = fit.encoder.embeddings, fit.probes, len(tested)
    n_views, n_layers, widths = 1 + len(fit.augmentations), len(layers), [len(x.centre) for x in embeddings]

    def roots(values: str) -> str:
        return g.Mul(g.Sign(values), g.Sqrt(g.Abs(values)))

    if any(each.projection.size for each in embeddings):
        parts = zip(map(roots, layers), embeddings, strict=True)
        projected = (g.MatMul(x, each.projection) if each.projection.size else x for x, each in parts)
        embedded = g.Concat(*projected, axis=1)
    else:
        embedded = roots(g.Concat(*layers, axis=1))
    embedded = g.ReduceMean(g.Reshape(embedded, [n_views, -1, sum(widths)]), axes=[0], keepdims=0)
    embedded = g.Sub(embedded, np.concatenate([each.centre for each in embeddings]))
    embedded = g.Div(embedded, np.repeat([each.spread for each in embeddings], widths))
    logits = g.Reshape(logits, [n_views, -1, n_classes])
    centred = g.Sub(logits, g.ReduceMean(logits, axes=[2]))
    own, mean = g.Gather(centred, [0]), g.ReduceMean(centred, axes=[0])
    prediction = g.ArgMax(g.Gather(logits, 0), axis=1, keepdims=0)

    # All layers at once, each filled up with zeros to the widest. Tensors are (rules, images, classes) from here.
    def padded(matrix: np.ndarray) -> np.ndarray:
        return np.pad(matrix, ((0, 0), (0, max(widths) - matrix.shape[1])))

    white = g.MatMul(embedded, block_diag(*(padded(each.whitening) for each in probes.gaussians)))
    white = g.Transpose(g.Reshape(white, [-1, n_layers, max(widths)]), perm=[1, 0, 2])
    means = np.array([padded(each.means).T for each in probes.gaussians])
    distances = g.Add(g.MatMul(white, -2 * means), (means**2).sum(axis=1, keepdims=True))
    distances = g.Relu(g.Add(distances, g.ReduceSumSquare(white, axes=[2])))
    rules = np.array([probes.logit_correction, probes.lda])
    # Both rules in one plain matrix, since OpenVINO cannot broadcast a matrix against a stack of them.
    probed = g.MatMul(embedded, np.hstack(list(rules[:, :-1])))
    probed = g.Transpose(g.Reshape(probed, [-1, len(rules), n_classes]), perm=[1, 0, 2])
    probed = g.Add(g.Add(probed, rules[:, -1:]), g.Mul(mean, [[[1.0]], [[0.0]]]))
    scales = [1, 1, 1 / 3, *[1 / PROBE_TEMPERATURE] * 2, *[-0.5] * n_layers]
    scores = g.Mul(g.Concat(mean, own, mean, probed, distances, axis=0), np.reshape(scales, (-1, 1, 1)))
    chosen = g.Cast(g.Equal(g.Unsqueeze(prediction, axes=[1]), np.arange(n_classes)), to=FLOAT)
    picked = g.ReduceSum(g.Mul(scores, chosen), axes=[2])
    odds = g.Sub(g.ReduceLogSumExp(g.Sub(scores, g.Mul(chosen, 1e30)), axes=[2]), picked)
    odds = g.Mul(g.Asinh(g.Div(odds, LOG_ODDS_SCALE)), LOG_ODDS_SCALE)
    nearest = g.Log(g.Add(g.ReduceMin(distances, axes=[2]), 1.0))
    sizes = g.Div(g.ReduceL2(mean, axes=[2]), n_classes**0.5), g.Gather(picked, [0])
    columns = g.Concat(odds, *sizes, nearest, axis=0)
    # The weights, from the order of `features.predictors` into that of these columns.
    order = [0, 1, 2, 5, 6, *range(7 + n_layers, 7 + 2 * n_layers), 3, 4, *range(7, 7 + n_layers)]
    weights = np.array(
        [np.pad(x, (0, 1 + len(order) - len(x))) for x in (fit.error_weights, fit.ood_weights)]
    )
    chances = g.Add(g.MatMul(weights[:, 1:][:, order], g.Reshape(columns, [len(order), -1])), weights[:, :1])
    wrong, stranger = g.Split(g.Reciprocal(g.Add(g.Exp(g.Neg(chances)), 1.0)), [1, 1], outputs=2)
    risk = g.Max(g.Add(wrong, g.Mul(g.Sub(1.0, wrong), stranger)), MIN_RISK)
    risk = g.Add(g.Reshape(risk, [-1]), g.Gather(np.where(tested, 0, np.nan), prediction))
    unfamiliarity = g.Div(
        g.Sub(g.Reshape(g.Gather(nearest, n_layers - 1), [-1]), fit.clean_distance[0]), fit.clean_distance[1]
    )
    return {
        "prediction": (prediction, INT64, ["n"]),
        "probabilities": (g.Softmax(g.Gather(logits, 0)), FLOAT, ["n", n_classes]),
        "risk": (risk, FLOAT, ["n"]),
        "accepted": (g.LessOrEqual(risk, "threshold"), TensorProto.BOOL, ["n"]),
        "unfamiliarity": (unfamiliarity, FLOAT, ["n"]),
    }


def _to_check_on(test: Split, fit: Fitted, are_bytes: bool) -> np.ndarray:
    some = test[evenly(range(len(test)), as_many_as_fit(test.images.shape[1:], *_CHECKED))]
    some, count = Split(some.images[:], some.labels, some.rows), -(-len(some) // len(DEFAULT_FAMILIES))
    families = (family.fitted_to(some.images) for family in DEFAULT_FAMILIES.values())
    copies = (Copies.drawn(some, family, count, fit.encoder.kind.fill, 0) for family in families)
    images = np.concatenate([some.images, *(each.images[:] for each in copies)], dtype=np.float32)
    return images.round().clip(0, 255).astype(np.uint8) if are_bytes else images


def _require_same(file: Path | bytes, images: np.ndarray, expected: pd.DataFrame) -> None:
    """In plain onnxruntime, for one image and then in batches."""
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    parts = [images[:1], *(images[1:][part] for part in batches(images[1:].shape, 2**20))]
    outputs = zip(*(session.run([*_TOLERANCES], {"images": part}) for part in parts), strict=True)
    for (name, tolerance), found in zip(_TOLERANCES.items(), map(np.concatenate, outputs), strict=True):
        if (off := ~np.isclose(found, expected[name], 0, tolerance, equal_nan=True)).any():
            seen = f"{found[off][0]:.4g} where the audit gives {expected[name][off].iloc[0]:.4g}"
            raise _AnswersDiffer(
                f"The exported graph's {name} is off for {off.sum()} of {len(off)} images, such as {seen}, so nothing "
                "was written. Export the model to ONNX yourself, in float32, and audit that file."
            )
