"""Finding, in a probe call, which output holds the class scores, and where their logits can be read."""

from collections.abc import Callable
from itertools import dropwhile

import numpy as np

from neuroprofile.display import listed
from neuroprofile.models.dataflow import (
    BOUNDING,
    DECIDING,
    RESCALING,
    SQUASHING,
    WEIGHTED,
    Dataflow,
    any_is_a,
    outputs_of,
)
from neuroprofile.models.plan import FINAL_ACTIVATIONS, ScoreOutput, agree
from neuroprofile.models.probe import Operation, ProbeCall, ProbedTensor, Tap, is_matrix

_GIVE_LOGITS = "Make it return its logits or its probabilities."


def candidate_outputs(call: ProbeCall) -> dict[str, Dataflow]:
    """The outputs that may hold the class scores, in the model's order, each with its dataflow.

    Feature maps and rankings are left out, and so is any output from which another candidate is computed.
    """
    outputs = call.outputs
    flows = {name: Dataflow(call, output.name) for name, output in outputs.items()}
    names = [name for name in outputs if not is_matrix(outputs[name].shape) and not flows[name].is_ranked()]
    if not names:
        shapes = [f"{outputs[name].shape}{', ranked' if flows[name].is_ranked() else ''}" for name in outputs]
        gives = f"an output of shape {' and '.join(shapes)}" if shapes else "no floating-point output"
        raise ValueError(f"The model gives {gives} for an input. It must give one score per class.")

    preferences: list[Callable[[str], bool]] = [
        lambda name: call.titles.get(name, name) == "logits",
        lambda name: outputs[name].values.shape[1] > 1,  # a single number beside them is a confidence
        lambda name: "aux" not in call.titles.get(name, name).lower(),
    ]
    for is_preferred in preferences:
        names = list(filter(is_preferred, names)) or names
    intermediate = {tensor for name in names for tensor in flows[name].tensors - {outputs[name].name}}
    return {name: flows[name] for name in names if outputs[name].name not in intermediate}


def classifying_output(call: ProbeCall) -> str:
    """The first of the `candidate_outputs`, unless another could as well be meant.

    The others must be as wide, and must either share its weighted operations or have fewer, as an auxiliary head has.
    """
    weighted = {
        name: [each.outputs for each in flow.operations if each.is_a(WEIGHTED)]
        for name, flow in candidate_outputs(call).items()
    }
    first, *others = weighted
    for other in others:
        is_another_head = len(weighted[other]) >= len(weighted[first]) and weighted[other] != weighted[first]
        if is_another_head or call.outputs[other].values.shape != call.outputs[first].values.shape:
            titles = listed([call.titles.get(name, name) for name in call.outputs])
            raise ValueError(
                f"The model has the outputs {titles}, and it is not clear which classifies the input. "
                "Return only the class scores, or name that output logits."
            )
    return first


def score_output(
    name: str, output: ProbedTensor, head_input: ProbedTensor, taps: dict[Tap, ProbedTensor], flow: Dataflow
) -> ScoreOutput:
    """How to get logits from the output `name`. `taps` and `flow` are those on the way to that output.

    The logits are the last tensor after the head whose softmax, log-softmax or sigmoid reproduces the output.
    """
    scores = output.values.astype(np.float64)
    width = scores.shape[1]
    rounding = max(tensor.rounding for tensor in (output, *taps.values()))
    tail = flow.after(head_input.name)
    after_head = outputs_of(tail)
    activations = FINAL_ACTIVATIONS if width > 1 else ["sigmoid"]
    for tap, tensor in reversed(taps.items()):
        is_candidate = tensor.name in after_head and tensor.values.shape == scores.shape
        if is_candidate and _only_squashes(flow.after(tensor.name)):
            for activation in activations:
                if agree(FINAL_ACTIVATIONS[activation](tensor.values.astype(np.float64)), scores, rounding):
                    return ScoreOutput(name, width, activation, logits_tap=tap, rounding=rounding)
    return ScoreOutput(
        name, width, _activation_behind(scores, tail, rounding), logits_tap=None, rounding=rounding
    )


def _only_squashes(operations: list[Operation]) -> bool:
    """Whether these operations squash without rescaling. A temperature would not show in saturated outputs."""
    rescales = any(each.is_a(RESCALING) and len(each.inputs) == 1 for each in operations)
    return not rescales and any_is_a(operations, SQUASHING)


def _activation_behind(scores: np.ndarray, tail: list[Operation], rounding: float) -> str | None:
    """The final activation, judged by the `scores` (inputs, width) and by the operations from the head on."""
    scores = scores[np.isfinite(scores).all(axis=1)]
    if not len(scores):
        raise ValueError(
            "The model returns NaN or infinity for random inputs in each of the ranges 0 to 1, 0 to 255 "
            "and -1 to 1. Check its weights and its preprocessing."
        )
    if any_is_a(tail, DECIDING) and (scores == scores.round()).all():
        raise ValueError(f"The model returns hard decisions, not scores. {_GIVE_LOGITS}")
    if scores.min() < 0:
        return None
    if scores.shape[1] > 1:
        sums = scores.sum(axis=1, keepdims=True)
        if agree(sums, np.ones_like(sums), rounding):
            return "softmax"
        has_constant_sum = agree(sums, sums[::-1], rounding)
        if has_constant_sum and any_is_a(tail, "softmax"):
            raise ValueError(f"The model gives probabilities that sum to {sums[0, 0]:.3g}. {_GIVE_LOGITS}")
    # A hard sigmoid, for one, is a clip and then a rescaling.
    from_bounding_on = dropwhile(lambda each: not each.is_a(BOUNDING), tail)
    is_squashed = any_is_a(tail, SQUASHING) or any_is_a(from_bounding_on, RESCALING)
    return "sigmoid" if is_squashed and scores.max() <= 1 else None
