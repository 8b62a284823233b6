"""`Reader`: a model made ready for inputs of one shape, with the self-check that it is read correctly."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from neuroprofile.arrays import MOST_VALUES_HELD
from neuroprofile.models.architecture import Architecture
from neuroprofile.models.base import Backend
from neuroprofile.models.layouts import probed
from neuroprofile.models.outputs import classifying_output, score_output
from neuroprofile.models.plan import FINAL_ACTIVATIONS, Readout, TapPlan, agree
from neuroprofile.models.probe import Shape, probe_inputs

Layers = str | list[str] | None  # the further layers to read: "auto", their names, or none

# Where memory allows; with fewer inputs, the last layers wait for their weights to be fetched.
MIN_BATCH_SIZE = 4
INPUT_COPIES = 4  # a rough allowance for the copies of a batch that preprocessing makes
N_COMPARED = 4  # inputs on which the tapped model is compared with the untapped one
# The next two are shares of a tensor's largest value, and were chosen by trial.
SAME_BATCH_TOLERANCE = 1e-4  # allows for another order of summing
OTHER_BATCH_TOLERANCE = 1e-2  # another batch may bring other kernels, and on a GPU coarser ones

_SIGMOIDS = (
    "The model has one sigmoid for each class, and the largest is taken as its prediction. The reported "
    "probabilities and confidence are the softmax of the logits, so they differ from the model's own outputs."
)


class Reader:
    """Probes a model, plans its taps, and then reads batches by that plan.

    Args:
        backend: the model.
        shape: of one input.
        layer: the layer whose output is the profile, or None for the head's input.
        layers: the further layers to summarise.
        output: the name of the output that holds the class scores, or None to find it.

    Attributes:
        plan: where the model is read.
        batch_size: the most inputs that `read` should be given.
        hidden_layers: the weighted layers before the head.
        has_sigmoids: whether the model gives one sigmoid for each of several classes.
    """

    def __init__(
        self, backend: Backend, shape: Shape, *, layer: str | None, layers: Layers, output: str | None
    ) -> None:
        layout, call = probed(backend, shape)
        for name, values in backend.weights():  # a ReLU can turn NaN into 0, so the outputs need not show it
            if values.dtype.kind in "fV" and np.isnan(values).any():  # "V" is bfloat16
                raise ValueError(f"The model's weight {name} holds NaN. Use an earlier checkpoint.")
        output = output or classifying_output(call)
        model = Architecture(call, call.outputs[output], backend.channels_first)
        profile = model.output_of(layer) if layer else model.penultimate(backend.layer_names())
        head_input = model.taps[model.head_input or profile]
        scores = score_output(output, call.outputs[output], head_input, model.taps, model.flow)
        if layers == "auto":
            names = {tap: model.name(tap) for tap in model.block_ends()}
        else:
            names = {model.output_of(name): name for name in layers or ()}
        self.plan = TapPlan(
            input_shape=shape,
            layout=layout,
            profile=model.pooled(profile),
            scores=scores,
            layers={names[tap]: model.pooled(tap) for tap in model.taps if tap in names},
        )
        self.hidden_layers = model.hidden_layers()
        self.has_sigmoids = scores.activation == "sigmoid" and scores.width > 1
        if self.has_sigmoids:
            warnings.warn(_SIGMOIDS, stacklevel=4)

        largest = max(
            INPUT_COPIES * math.prod(shape), *(math.prod(each.shape) for each in call.taps.values())
        )
        at_least = min(MIN_BATCH_SIZE, MOST_VALUES_HELD // largest)
        self.batch_size = max(1, at_least, backend.batch_values // largest)
        self._backend = backend
        self._read = backend.reader(self.plan)
        self._is_checked = False
        self._untapped: Callable[[np.ndarray], Any] | None = None  # only for a model that tapping alters

    def read(self, batch: np.ndarray) -> Readout:
        """Read a preprocessed float32 batch. The first one also serves for the self-check."""
        if not self._is_checked:
            self._self_check(batch)
        readout = self._read_padded(batch) if self._backend.keeps_buffers else self._read(batch)
        self._require_logits_give_output(readout)
        if not self._untapped:
            return readout
        # Where tapping changed the scores, the logits come from the model's own scores instead.
        own = np.asarray(self._untapped(batch), np.float32)
        own_logits = self.plan.scores._replace(logits_tap=None).logits(own, np)
        logits = np.where(_rows_differ(readout.output, own)[:, None], own_logits, readout.logits)
        return readout._replace(logits=logits, output=own)

    def _read_padded(self, batch: np.ndarray) -> Readout:
        """Repeat some inputs to reach a round batch size, so that the framework keeps buffers for few sizes.

        There are four round sizes in each doubling, such as 32, 40, 48 and 56.
        """
        n_inputs = len(batch)
        step = 2 ** max(0, n_inputs.bit_length() - 3)
        n_repeats = min(-n_inputs % step, self.batch_size - n_inputs)
        if n_repeats <= 0:
            return self._read(batch)
        *arrays, layers = self._read(np.concatenate([batch, batch[:n_repeats]]))
        profile, logits, output, *layers = (np.asarray(values)[:n_inputs] for values in (*arrays, *layers))
        return Readout(profile, logits, output, layers)

    def _require_logits_give_output(self, readout: Readout) -> None:
        """The final activation was inferred from noise, so it is confirmed on every real batch."""
        scores = self.plan.scores
        if not scores.activation:
            return
        own = np.asarray(readout.output, np.float64).reshape(-1, scores.width)
        logits = np.asarray(readout.logits, np.float64)
        with np.errstate(invalid="ignore"):
            if scores.width == 1:
                logits = logits[:, 1:] - logits[:, :1]
            ours = FINAL_ACTIVATIONS[scores.activation](logits)
        if not agree(ours, own, scores.rounding):
            raise ValueError(
                f"The model's outputs seemed to come from a {scores.activation}, but on these inputs they "
                f"differ from a {scores.activation} by up to {np.nanmax(abs(ours - own)):.3g}. Make the "
                "model return its logits, or end in a plain softmax or sigmoid."
            )

    def _self_check(self, batch: np.ndarray) -> None:
        """Refuse a model that is random, or that mixes the inputs of a batch. Note whether tapping alters it."""
        inputs = np.concatenate([batch[:2], probe_inputs(self.plan.input_shape)[:1]])
        if where := self._first_difference(inputs, inputs, SAME_BATCH_TOLERANCE, n_rows=len(inputs)):
            raise ValueError(
                f"The model returns different outputs for the same input on two calls, first {where}. Check "
                "whether dropout or a random augmentation stays on during inference."
            )
        copies_of_first = inputs[[0] * len(inputs)]
        tolerance = OTHER_BATCH_TOLERANCE + 30 * self.plan.scores.rounding
        if where := self._first_difference(inputs, copies_of_first, tolerance, n_rows=1):
            raise ValueError(
                f"The model's output for an input depends on the other inputs in its batch, first {where}. "
                "Check for batch normalisation in training mode, or a softmax along the batch axis."
            )
        untapped = self._backend.untapped(self.plan)
        few = batch[:N_COMPARED]
        if self._backend.is_altered_by_taps or _rows_differ(self._read(few).output, untapped(few)).any():
            self._untapped = untapped
        self._is_checked = True

    def _first_difference(self, batch: np.ndarray, other: np.ndarray, tolerance: float, n_rows: int) -> str:
        """In words, where the results for the first `n_rows` of two batches begin to differ, or "" if nowhere."""

        def differ(first: Any, second: Any) -> bool:
            first = np.asarray(first)[:n_rows]
            largest = np.abs(first[np.isfinite(first)]).max(initial=0)
            limit = 1e-6 + tolerance * largest
            return not np.allclose(first, np.asarray(second)[:n_rows], rtol=0, atol=limit, equal_nan=True)

        readout = self._read(batch)
        other_readout = self._read(other)
        if not (
            differ(readout.profile, other_readout.profile) or differ(readout.output, other_readout.output)
        ):
            return ""
        taps = self._backend.probe(batch, self.plan.layout).taps
        other_taps = self._backend.probe(other, self.plan.layout).taps
        for tap, tensor in taps.items():
            if tap in other_taps and differ(tensor.values, other_taps[tap].values):
                return f"{'before' if tap.side == 'input' else 'in'} the layer {tap.layer!r}"
        return "after its last layer"


def _rows_differ(tapped: Any, own: Any) -> np.ndarray:
    """(inputs,): whether an input's scores lie further apart than another order of summing explains."""
    own = np.asarray(own, np.float64).reshape(len(own), -1)
    tapped = np.asarray(tapped, np.float64).reshape(own.shape)
    return abs(tapped - own).max(axis=1) > SAME_BATCH_TOLERANCE * abs(own).max(axis=1)
