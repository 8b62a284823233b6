"""What ONNX and TFLite share: a static graph whose tensors have names, and may be quantised."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from neuroprofile.models.base import Backend
from neuroprofile.models.dataflow import WEIGHTED
from neuroprofile.models.plan import InputLayout, PooledTap, Readout, TapPlan
from neuroprofile.models.pooling import summarised
from neuroprofile.models.probe import CallFailed, Operation, ProbeCall, ProbedTensor, Tap, rounding_error

Session = Callable[[np.ndarray], list[np.ndarray]]
Tensors = dict[str, np.ndarray]


class GraphBackend(Backend):
    """A backend for a static graph. Each operation counts as a layer, and is named by the tensor that it gives.

    A subclass sets these attributes from its file, and implements `session` and `weights`.

    Attributes:
        input_name: of the graph's input tensor.
        input_dtype: of that tensor.
        outputs: the names of the graph's output tensors.
        titles: the name by which a user knows an output, where that differs from its tensor's.
        operations: those that depend on the input, in an order in which they can run.
        quantised: the scale and the zero point of each integer tensor, whose real values are (q - zero) * scale.
        fixed_batch: the only batch size that the graph takes, if there is one.
        convolves_channels_first: the data format of the graph's convolutions and pooling.
    """

    input_name: str
    input_dtype: np.dtype
    outputs: list[str]
    titles: Mapping[str, str] = {}
    operations: list[Operation]
    quantised: dict[str, tuple[float, int]]
    fixed_batch: int | None
    convolves_channels_first: bool

    @abstractmethod
    def session(self, tensors: Sequence[str]) -> Session:
        """A function from a batch, in the graph's own layout and type, to these tensors as the graph holds them."""

    def layer_names(self) -> list[str]:
        return list(self._producers())

    def probe(self, batch: np.ndarray, layout: InputLayout) -> ProbeCall:
        """Run the graph with every tensor as an output."""
        producers = self._producers()
        names = list(dict.fromkeys([*producers, *self.outputs]))
        try:
            tensors = self._runner(names, layout)(batch)
            if not self.fixed_batch and tensors.keys().isdisjoint(self.outputs):
                raise CallFailed  # no output has a row for each input
        except Exception as error:  # the runtimes' errors have no common base
            if self.fixed_batch:
                raise CallFailed(str(error)) from error
            self.fixed_batch = 1  # exported graphs often claim any batch size, and then reshape to one
            return self.probe(batch, layout)

        def probed(name: str, channels_first: bool | None = None) -> ProbedTensor:
            rounding = rounding_error(tensors[name].itemsize, name in self.quantised)
            return ProbedTensor(name, self._dequantised(name, tensors[name]), rounding, channels_first)

        readable = {name for name in tensors if tensors[name].dtype.kind == "f" or name in self.quantised}
        # A product of two activations, as in attention, has two inputs here and no weights.
        weighted = {name for name, each in producers.items() if each.is_a(WEIGHTED) and len(each.inputs) == 1}
        taps = {}
        for name, operation in producers.items():
            if name not in readable:
                continue
            channels_first = self.convolves_channels_first if operation.is_a("conv|pool") else None
            if name in weighted and operation.inputs[0] in readable:
                taps[Tap(name, "input")] = probed(str(operation.inputs[0]), channels_first)
            taps[Tap(name, "output")] = probed(name, channels_first)
        return ProbeCall(
            input=self.input_name,
            operations=self.operations,
            taps=taps,
            outputs={name: probed(name) for name in self.outputs if name in readable},
            weighted_layers=weighted,
            titles=self.titles,
        )

    def tapped_tensors(self, plan: TapPlan) -> list[str]:
        """The names of the tensors that a plan reads, in the order of `OnnxNetwork.tensors`."""
        producers = self._producers()

        def name_at(tap: Tap) -> str:
            return str(producers[tap.layer].inputs[0]) if tap.side == "input" else tap.layer

        scores = plan.scores
        logits = name_at(scores.logits_tap) if scores.logits_tap else scores.name
        return [scores.name, logits, *(name_at(each.tap) for each in plan.pooled)]

    def reader(self, plan: TapPlan) -> Callable[[np.ndarray], Readout]:
        """Run the graph with the tapped tensors as further outputs."""
        names = self.tapped_tensors(plan)
        run = self._runner(sorted(set(names) - {self.input_name}), plan.layout)
        layers = list(zip(names[3:], plan.layers.values(), strict=True))

        def read(batch: np.ndarray) -> Readout:
            """The first three tensors are the output, the source of the logits, and the profile."""
            tensors = run(batch)
            output, logits, profile = (self._dequantised(name, tensors[name]) for name in names[:3])
            if plan.profile.axes:
                profile = profile.mean(plan.profile.axes)
            return Readout(
                profile=profile.reshape(len(batch), -1),
                logits=plan.scores.logits(logits, np),
                output=output,
                layers=[self._summarised(name, tensors[name], pooled) for name, pooled in layers],
            )

        return read

    def untapped(self, plan: TapPlan) -> Callable[[np.ndarray], np.ndarray]:
        name = plan.scores.name
        run = self._runner([name], plan.layout)
        return lambda batch: self._dequantised(name, run(batch)[name])

    def after_fork(self) -> None:
        """Only the sessions have threads, and a child process makes its own."""

    def _producers(self) -> dict[str, Operation]:
        """The operation that gives each tensor."""
        return {str(name): each for each in self.operations for name in each.outputs if name}

    def _runner(self, names: list[str], layout: InputLayout) -> Callable[[np.ndarray], Tensors]:
        """A function from a batch of any size to the input tensor, and to those named that have a row per input."""
        session = self.session(names)

        def run_once(batch: np.ndarray) -> Tensors:
            """For a batch in the graph's own layout, type and size."""
            tensors = {self.input_name: batch}
            for name, values in zip(names, session(batch), strict=True):
                if not isinstance(values, np.ndarray):  # ONNX also has sequences and maps
                    continue
                if len(batch) == 1 and values.ndim < 2:  # a squeeze may have taken the batch axis too
                    values = values.reshape(1, -1)
                if values.shape[:1] == (len(batch),):
                    tensors[name] = values
            return tensors

        def run(inputs: np.ndarray) -> Tensors:
            """In parts, if the batch size is fixed. The last part is filled up with repeats."""
            batch = self._as_input(layout.arranged(inputs, np))
            size = self.fixed_batch
            if not size or size == len(batch):
                return run_once(batch)
            n_parts = -(-len(batch) // size)
            parts = [run_once(part) for part in np.resize(batch, (n_parts, size, *batch.shape[1:]))]
            return {name: np.concatenate([part[name] for part in parts])[: len(batch)] for name in parts[0]}

        return run

    def _as_input(self, batch: np.ndarray) -> np.ndarray:
        """A float batch in the graph's input type, quantised if that is an integer."""
        if self.input_dtype.kind != "f":
            scale, zero = self.quantised.get(self.input_name, (1.0, 0))
            limits = np.iinfo(self.input_dtype)
            batch = np.rint(batch / scale) + zero
            batch.clip(limits.min, limits.max, out=batch)
        return np.ascontiguousarray(batch, self.input_dtype)

    def _dequantised(self, name: str, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32, copy=False)
        if name not in self.quantised:
            return values
        scale, zero = self.quantised[name]
        return (values - zero) * scale

    def _summarised(self, name: str, values: np.ndarray, pooled: PooledTap) -> np.ndarray:
        """It is cheaper to dequantise the summary than the feature map. Only the means have the zero point."""
        summary = summarised(values, pooled)
        if name in self.quantised:
            scale, zero = self.quantised[name]
            summary[:, : pooled.width] -= zero
            summary *= scale
        return summary
