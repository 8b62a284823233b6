"""The part of the exported graph that does what the error model does: from a trace to its risk.

It builds the features that `detectors.error_model.features` describes, and matches them to their weights by name.
For a single input, the time goes by the number of nodes. So features of one kind are stacked along a first axis, and
computed together.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from neuroprofile.detectors.error_model.encoding import Encoder
from neuroprofile.detectors.error_model.features import (
    LOGIT_TEMPERATURE,
    PROBE_TEMPERATURE,
    layer_names,
)
from neuroprofile.detectors.error_model.fitted import Fitted
from neuroprofile.detectors.error_model.probes import ClassGaussians, Probes
from neuroprofile.detectors.error_model.regression import MIN_RISK
from neuroprofile.detectors.error_model.source_probes import SOURCE_FEATURES
from neuroprofile.detectors.log_odds import LOG_ODDS_SCALE
from neuroprofile.serving.export.graph import FLOAT, GraphBuilder

# Subtracted from a score to leave it out of a log-sum-exp. Infinity would give NaN where it is multiplied by 0.
_HUGE = 1e30


class Stack(NamedTuple):
    """A `tensor` of shape (names, inputs, ...), whose slices along the first axis have these `names`."""

    names: Sequence[str]
    tensor: str


def risk_and_unfamiliarity(
    graph: GraphBuilder, fitted: Fitted, logits: str, layers: list[str], predictions: str
) -> tuple[str, str]:
    """As `Fitted.scores`. Both results are (inputs,).

    Args:
        graph: to which the nodes are added.
        fitted: the error model.
        logits: (passes, inputs, classes). The first pass is of the inputs as given, and the others of their
            test-time augmentations.
        layers: (passes * inputs, width) for each layer that the error model reads, the penultimate one last.
        predictions: (inputs,).
    """
    embeddings = _mean_embeddings(graph, fitted.encoder, layers, n_passes=1 + len(fitted.augmentations))
    features = _features(graph, fitted, logits, embeddings, predictions)
    if fitted.source:
        features = _joined(graph, features, _source_features(graph, fitted, layers, embeddings, predictions))
    distance = graph.Gather(features.tensor, features.names.index(fitted.distance_name))
    mean, std = fitted.clean_distance
    return _risk(graph, fitted, features), graph.Div(graph.Sub(distance, mean), std)


def _mean_embeddings(graph: GraphBuilder, encoder: Encoder, layers: list[str], n_passes: int) -> str:
    """(inputs, dimensions): `Embedding.of` for all layers side by side, averaged over the passes."""
    embeddings = encoder.embeddings
    if any(embedding.projection.size for embedding in embeddings):
        projected = []
        for layer, embedding in zip(layers, embeddings, strict=True):
            roots = _signed_roots(graph, layer)
            projected.append(
                graph.MatMul(roots, embedding.projection) if embedding.projection.size else roots
            )
        joined = graph.Concat(*projected, axis=1)
    else:
        joined = _signed_roots(graph, graph.Concat(*layers, axis=1))
    by_pass = graph.Reshape(joined, [n_passes, -1, sum(encoder.widths)])
    mean = graph.ReduceMean(by_pass, axes=[0], keepdims=0)
    centres = np.concatenate([embedding.centre for embedding in embeddings])
    spreads = np.repeat([embedding.spread for embedding in embeddings], encoder.widths)
    return graph.Div(graph.Sub(mean, centres), spreads)


def _signed_roots(graph: GraphBuilder, values: str) -> str:
    return graph.Mul(graph.Sign(values), graph.Sqrt(graph.Abs(values)))


def _one_hot(graph: GraphBuilder, predictions: str, n_classes: int) -> str:
    """(inputs, classes)."""
    return graph.Cast(graph.Equal(graph.Unsqueeze(predictions, axes=[1]), np.arange(n_classes)), to=FLOAT)


def _source_features(
    graph: GraphBuilder, fitted: Fitted, layers: list[str], embeddings: str, predictions: str
) -> Stack:
    """(2, inputs), as `SourceProbes.features`."""
    assert fitted.source
    slopes = fitted.source.classifier[:-1]
    roots = _signed_roots(graph, graph.Concat(*layers, axis=1))
    by_pass = graph.Reshape(roots, [1 + len(fitted.augmentations), -1, len(slopes)])
    products = graph.MatMul(graph.ReduceMean(by_pass, axes=[0], keepdims=0), slopes)
    scores = graph.Unsqueeze(graph.Add(products, fitted.source.classifier[-1]), axes=[0])
    one_hot = _one_hot(graph, predictions, fitted.encoder.signature.classes)
    log_odds = _log_odds_against(
        graph, scores, one_hot, graph.ReduceSum(graph.Mul(scores, one_hot), axes=[2])
    )

    widths = fitted.encoder.widths
    penultimate = graph.Gather(embeddings, np.arange(sum(widths[:-1]), sum(widths)), axis=1)
    distances = _squared_distances(graph, [fitted.source.gaussians], penultimate)
    nearest = graph.Log(graph.Add(graph.ReduceMin(distances, axes=[2]), 1.0))
    return Stack(SOURCE_FEATURES, graph.Reshape(graph.Concat(log_odds, nearest, axis=0), [2, -1]))


def _features(graph: GraphBuilder, fitted: Fitted, logits: str, embeddings: str, predictions: str) -> Stack:
    """(features, inputs). Their order is the graph's own, and not that of `feature_names`."""
    n_classes = fitted.encoder.signature.classes
    layers = layer_names(len(fitted.probes.gaussians))
    centred = graph.Sub(logits, graph.ReduceMean(logits, axes=[2]))
    own_logits = graph.Gather(centred, [0])
    mean_logits = graph.ReduceMean(centred, axes=[0])
    distances = _squared_distances(graph, fitted.probes.gaussians, embeddings)

    # Each sort of class scores, with its temperature. A Gaussian's log-likelihood is its squared distance over -2.
    scores = _tempered(
        graph,
        (Stack(["mean_log_odds"], mean_logits), 1),
        (Stack(["own_log_odds"], own_logits), 1),
        (Stack(["softened_log_odds"], mean_logits), LOGIT_TEMPERATURE),
        (_probe_scores(graph, fitted.probes, embeddings, mean_logits), PROBE_TEMPERATURE),
        (Stack([f"{layer}_log_odds" for layer in layers], distances), -2),
    )
    one_hot = _one_hot(graph, predictions, n_classes)
    predicted_scores = graph.ReduceSum(graph.Mul(scores.tensor, one_hot), axes=[2])
    nearest = graph.Log(graph.Add(graph.ReduceMin(distances, axes=[2]), 1.0))
    features = _joined(
        graph,
        Stack(scores.names, _log_odds_against(graph, scores.tensor, one_hot, predicted_scores)),
        Stack(["logit_std"], graph.Div(graph.ReduceL2(mean_logits, axes=[2]), n_classes**0.5)),
        Stack(["predicted_logit"], graph.Gather(predicted_scores, [scores.names.index("mean_log_odds")])),
        Stack([f"{layer}_mahalanobis" for layer in layers], nearest),
    )
    return Stack(features.names, graph.Reshape(features.tensor, [len(features.names), -1]))


def _squared_distances(graph: GraphBuilder, gaussians: list[ClassGaussians], embeddings: str) -> str:
    """(layers, inputs, classes), as `Probes.squared_distances`: |x|^2 - 2 x.m + |m|^2, after whitening."""
    width = max(len(layer.whitening) for layer in gaussians)

    def widened(matrix: np.ndarray) -> np.ndarray:
        """Columns of zeros change no distance, and let all layers share one tensor."""
        return np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])))

    whitening = block_diag(*(widened(layer.whitening) for layer in gaussians))
    whitened = _matrix_products(graph, embeddings, whitening, count=len(gaussians))
    means = np.array([widened(layer.means).T for layer in gaussians])  # (layers, width, classes)
    distances = graph.Add(graph.MatMul(whitened, -2 * means), (means**2).sum(axis=1, keepdims=True))
    return graph.Relu(graph.Add(distances, graph.ReduceSumSquare(whitened, axes=[2])))


def _probe_scores(graph: GraphBuilder, probes: Probes, embeddings: str, mean_logits: str) -> Stack:
    """(2, inputs, classes): the logits plus their correction, and the LDA's scores."""
    maps = {"corrected_log_odds": probes.logit_correction, "lda_log_odds": probes.lda}
    slopes = np.hstack([weights[:-1] for weights in maps.values()])
    intercepts = [weights[-1:] for weights in maps.values()]
    scores = graph.Add(_matrix_products(graph, embeddings, slopes, count=len(maps)), intercepts)
    adds_logits = [[[float(name == "corrected_log_odds")]] for name in maps]
    return Stack(list(maps), graph.Add(scores, graph.Mul(mean_logits, adds_logits)))


def _matrix_products(graph: GraphBuilder, rows: str, side_by_side: np.ndarray, count: int) -> str:
    """(count, inputs, columns): `rows` times each of `count` matrices, which stand side by side in one.

    OpenVINO cannot broadcast a matrix against a stack of matrices.
    """
    products = graph.Reshape(graph.MatMul(rows, side_by_side), [-1, count, side_by_side.shape[1] // count])
    return graph.Transpose(products, perm=[1, 0, 2])


def _joined(graph: GraphBuilder, *stacks: Stack) -> Stack:
    names = [name for stack in stacks for name in stack.names]
    return Stack(names, graph.Concat(*(stack.tensor for stack in stacks), axis=0))


def _tempered(graph: GraphBuilder, *pairs: tuple[Stack, float]) -> Stack:
    """The stacks of class scores joined into one, each divided by the temperature that it is paired with."""
    scores = _joined(graph, *(stack for stack, _ in pairs))
    factors = [[[1 / temperature]] for stack, temperature in pairs for _ in stack.names]
    return Stack(scores.names, graph.Mul(scores.tensor, factors))


def _log_odds_against(graph: GraphBuilder, scores: str, one_hot: str, predicted_scores: str) -> str:
    """(stack, inputs, 1), as `log_odds_against`. `one_hot` (inputs, classes) marks the predictions."""
    others = graph.ReduceLogSumExp(graph.Sub(scores, graph.Mul(one_hot, _HUGE)), axes=[2])
    log_odds = graph.Sub(others, predicted_scores)
    return graph.Mul(graph.Asinh(graph.Div(log_odds, LOG_ODDS_SCALE)), LOG_ODDS_SCALE)


def _risk(graph: GraphBuilder, fitted: Fitted, features: Stack) -> str:
    """(inputs,): the chance that the prediction is wrong or the input is OOD, by the two logistic regressions."""
    intercepts = []
    slopes = []
    for intercept, *weights in (fitted.error_weights, fitted.ood_weights):
        # A regression may have weights for only the first features.
        weight_of = dict(zip_longest(fitted.feature_names, weights, fillvalue=0.0))
        intercepts.append([intercept])
        slopes.append([weight_of[name] for name in features.names])
    log_odds = graph.Add(graph.MatMul(slopes, features.tensor), intercepts)
    # Written out, since a runtime's Sigmoid is approximate, and the smallest risks matter most.
    chances = graph.Reciprocal(graph.Add(graph.Exp(graph.Neg(log_odds)), 1.0))
    wrong, ood = graph.Split(chances, [1, 1], outputs=2)
    either = graph.Add(wrong, graph.Mul(graph.Sub(1.0, wrong), ood))
    return graph.Reshape(graph.Max(either, MIN_RISK), [-1])
