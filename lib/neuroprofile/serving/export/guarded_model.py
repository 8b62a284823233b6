"""Assembling the exported graph, from images to accepted predictions, and checking it against the library."""

import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from onnx import TensorProto, helper

from neuroprofile.arrays import as_many_as_fit, batches, evenly
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.families import REFLECT, Fill
from neuroprofile.changes.kinds import InputKind
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.error_model.fitted import Fitted
from neuroprofile.detectors.error_model.regression import MAX_RISK
from neuroprofile.images.augmentation import augmented
from neuroprofile.images.blank import plain_contrast
from neuroprofile.images.catalogue import DEFAULT_FAMILIES
from neuroprofile.images.kind import Images
from neuroprofile.images.preprocess import Preprocess
from neuroprofile.models.classifier import as_onnx
from neuroprofile.models.probe import Shape
from neuroprofile.serving.export.file import write_checked
from neuroprofile.serving.export.graph import FLOAT, GraphBuilder, Port
from neuroprofile.serving.export.network import NetworkWriter
from neuroprofile.serving.export.risk import risk_and_unfamiliarity
from neuroprofile.serving.scoring import Scorer

FORMAT = "neuroprofile guarded model"
FORMAT_VERSION = 1
# How far the file's outputs may lie from the library's. Chosen by trial, to allow for float32 in another runtime.
TOLERANCES = {"prediction": 0, "risk": 0.002, "unfamiliarity": 0.02}
# The check takes at most so many clean images, and as many transformed ones. Both bound its time.
MAX_CHECKED_IMAGES = 100
MAX_CHECKED_VALUES = 5_000_000  # pixel values among the clean images
CHECK_BATCH_VALUES = 2**20  # pixel values in one batch of the check


class _OutputsDiffer(ValueError):
    """The exported graph does not give the library's results."""


def write(
    scorer: Scorer,
    path: Path,
    *,
    max_error: float,
    max_missed: Mapping[int, float],
    test: Split,
    audit_id: str,
) -> None:
    """Build the graph, check it and write it. The arguments are those of `export`."""
    errors = scorer.watchable()
    dataset = scorer.dataset
    preprocess = scorer.net.preprocess
    threshold = errors.threshold(max_error=max_error, max_missed=max_missed, class_names=dataset.class_names)
    takes_bytes = dataset.values.whole and 0 <= dataset.values.low <= dataset.values.high <= 255
    images = _images_to_check(test, errors.fitted_.encoder.kind.fill, takes_bytes)
    check = partial(_require_same, images=images, expected=scorer.table(images))
    metadata = {
        "classes": dataset.class_names,
        "threshold": threshold,
        "max_error": float(max_error),
        "max_missed": {dataset.class_names[label]: limit for label, limit in max_missed.items()},
        "crop": preprocess.crop,
        "interpolation": preprocess.interpolation,
        "resize": preprocess.resize or (None if preprocess.crop else dataset.shape[:2]),
        "model": dataset.weights,
        "audit": audit_id,
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
    }

    def attempt(exact: bool) -> None:
        model = _guarded_model(scorer, errors.fitted_, threshold, takes_bytes=takes_bytes, exact=exact)
        helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
        write_checked(model, path, check)

    try:
        attempt(exact=False)  # the faster graph, which `NetworkWriter` describes
    except _OutputsDiffer:
        attempt(exact=True)


def _guarded_model(
    scorer: Scorer, fitted: Fitted, threshold: float, *, takes_bytes: bool, exact: bool
) -> Any:
    """The `onnx.ModelProto`, whose inputs and outputs docs/serving.md lists."""
    shape = scorer.dataset.shape
    n_classes = len(scorer.tested)
    network, plan = as_onnx(scorer.net, shape)
    graph = GraphBuilder(network.model)

    # One call of the network takes the images as given, and then all of them under each augmentation.
    images = _never_empty(graph, graph.Cast("images", to=FLOAT), shape)
    fill = fitted.encoder.kind.fill
    passes = [images, *(_augmented(graph, images, name, shape, fill) for name in fitted.augmentations)]
    batch = _normalised(graph, graph.Concat(*passes, axis=0), scorer.net.preprocess, shape)
    logits, profile, *summaries = NetworkWriter(graph, network, plan, exact=exact).trace(batch)
    summary_of = dict(zip(plan.layers, summaries, strict=True))
    layers = [*(summary_of[name] for name in fitted.encoder.signature.layers), profile]

    logits = graph.Reshape(logits, [len(passes), -1, n_classes])
    own_logits = graph.Gather(logits, 0)
    predictions = graph.ArgMax(own_logits, axis=1, keepdims=0)
    risk, unfamiliarity = risk_and_unfamiliarity(graph, fitted, logits, layers, predictions)
    risk = graph.Where(_are_blank(graph, images, fitted.encoder.kind), MAX_RISK, risk)
    # The risk is NaN for a predicted class that the test set lacks.
    risk = graph.Add(risk, graph.Gather(np.where(scorer.tested, 0, np.nan), predictions))
    accepted = graph.LessOrEqual(risk, graph.constant(float(threshold), "threshold"))

    def output(tensor: str, element_type: int, *sizes: int) -> Port:
        return Port(graph.without_padding(tensor, "images"), element_type, ["n", *sizes])

    return graph.finished(
        inputs=[
            Port("images", TensorProto.UINT8 if takes_bytes else FLOAT, ["n", *shape]),
            Port("threshold", FLOAT, []),
        ],
        outputs={
            "prediction": output(predictions, TensorProto.INT64),
            "probabilities": output(graph.Softmax(own_logits), FLOAT, n_classes),
            "risk": output(risk, FLOAT),
            "accepted": output(accepted, TensorProto.BOOL),
            "unfamiliarity": output(unfamiliarity, FLOAT),
        },
    )


def _never_empty(graph: GraphBuilder, images: str, shape: Shape) -> str:
    """The float images, or one blank image in place of an empty batch, on which many networks fail."""
    n_missing = graph.Max(graph.Sub(1, graph.length(images)), 0)
    # Pad takes the counts before each axis, and then those after each axis.
    pads = graph.Concat([0] * (1 + len(shape)), n_missing, [0] * len(shape), axis=0)
    return graph.Reshape(graph.Pad(images, pads), [-1, *shape])


def _are_blank(graph: GraphBuilder, images: str, kind: InputKind) -> str:
    """(images,), as `images.blank.are_blank`."""
    assert isinstance(kind, Images), "only a model of images is exported"
    # One axis at a time, since a runtime reduces whole rows of pixels faster.
    lows = graph.ReduceMin(graph.ReduceMin(images, axes=[1], keepdims=0), axes=[1], keepdims=0)
    highs = graph.ReduceMax(graph.ReduceMax(images, axes=[1], keepdims=0), axes=[1], keepdims=0)
    contrasts = graph.ReduceMax(graph.Sub(highs, lows), axes=[1], keepdims=0)
    is_plain = graph.LessOrEqual(contrasts, plain_contrast(kind.pixel_range))
    usual = kind.plain
    if usual is None:
        return is_plain
    excesses = graph.Max(graph.Sub(usual.darkest, lows), graph.Sub(highs, usual.brightest))
    has_usual_colour = graph.LessOrEqual(graph.ReduceMax(excesses, axes=[1], keepdims=0), 0.0)
    is_usual = graph.And(has_usual_colour, graph.Greater(contrasts, usual.min_contrast))
    return graph.And(is_plain, graph.Not(is_usual))


def _augmented(graph: GraphBuilder, images: str, augmentation: str, shape: Shape, fill: Fill) -> str:
    """The images under a test-time augmentation.

    An augmentation only moves whole pixels. So augmenting an image of the pixels' own indices shows where each pixel
    comes from. A constant `fill` is appended as one more pixel.
    """
    height, width, channels = shape
    n_pixels = height * width
    indices = np.arange(n_pixels, dtype=np.float32).reshape(1, height, width, 1)
    sources = augmented(indices, augmentation, REFLECT if fill == REFLECT else n_pixels)
    pixels = graph.Reshape(images, [-1, n_pixels, channels])
    if fill != REFLECT:
        pixels = graph.Pad(pixels, [0, 0, 0, 0, 1, 0], float(fill))
    return graph.Gather(pixels, sources[0, ..., 0].astype(int), axis=1)


def _normalised(graph: GraphBuilder, images: str, preprocess: Preprocess, shape: Shape) -> str:
    """As `Preprocess.normalised`. Constants span a row of pixels, since an axis of three is slow to broadcast."""
    if preprocess.bgr:
        images = graph.Gather(images, np.arange(shape[2])[::-1], axis=3)
    images = graph.Mul(images, preprocess.scale)
    if preprocess.mean:
        images = graph.Sub(images, np.broadcast_to(preprocess.mean, shape[1:]))
    if preprocess.std:
        images = graph.Div(images, np.broadcast_to(preprocess.std, shape[1:]))
    return images


def _images_to_check(test: Split, fill: Fill, takes_bytes: bool) -> np.ndarray:
    """Some test images, and about as many under the default transformations, in the file's input type."""
    n_clean = as_many_as_fit(test.images.shape[1:], MAX_CHECKED_IMAGES, MAX_CHECKED_VALUES)
    chosen = test[evenly(range(len(test)), n_clean)]
    clean = Split(chosen.images[:], chosen.labels, chosen.rows)
    n_per_family = math.ceil(len(clean) / len(DEFAULT_FAMILIES))
    parts = [clean.images]
    for family in DEFAULT_FAMILIES.values():
        parts.append(Copies.drawn(clean, family.fitted_to(clean.images), n_per_family, fill, 0).images[:])
    images = np.concatenate(parts, dtype=np.float32)
    return images.round().clip(0, 255).astype(np.uint8) if takes_bytes else images


def _require_same(file: Path | bytes, images: np.ndarray, expected: pd.DataFrame) -> None:
    """Run the file in plain onnxruntime, on one image and then on batches, and compare with the library's scores."""
    onnxruntime.set_default_logger_severity(3)  # errors only
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    rest = images[1:]
    parts = [images[:1], *(rest[rows] for rows in batches(rest.shape, CHECK_BATCH_VALUES))]
    results = [session.run(list(TOLERANCES), {"images": part}) for part in parts]
    for index, (name, tolerance) in enumerate(TOLERANCES.items()):
        values = np.concatenate([result[index] for result in results])
        is_off = ~np.isclose(values, expected[name], rtol=0, atol=tolerance, equal_nan=True)
        if is_off.any():
            raise _OutputsDiffer(
                f"The exported graph's {name} differs from the audit's for {is_off.sum()} of {len(is_off)} "
                f"images, so nothing was written. For example, the graph gives {values[is_off][0]:.4g} "
                f"where the audit gives {expected[name][is_off].iloc[0]:.4g}. Export the model to ONNX "
                "yourself, in float32, and audit that file."
            )
