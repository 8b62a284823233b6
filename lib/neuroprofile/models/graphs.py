"""What ONNX and TFLite share: a fixed graph whose tensors have names, and may be quantised."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from neuroprofile.models.base import Backend, InputLayout, PooledTap, Readout, TapPlan, summarised
from neuroprofile.models.probe import (
    WEIGHTED,
    CallFailed,
    Operation,
    ProbeCall,
    ProbedTensor,
    Tap,
    rounding_of,
)

Session = Callable[[np.ndarray], list[np.ndarray]]


class GraphBackend(Backend):
    """A layer is named by the tensor that it gives. `fixed_batch` is the only batch size that the graph takes."""

    image: str
    image_type: np.dtype
    outputs: list[str]
    operations: list[Operation]  # those downstream of the image
    quantised: dict[str, tuple[float, int]]  # scale and zero point
    fixed_batch: int | None
    convolves_channels_first: bool
    titles: Mapping[str, str] = {}  # of outputs whose tensors have other names

    @abstractmethod
    def session(self, tensors: Sequence[str]) -> Session:
        """From a batch of inputs, to these tensors as the graph holds them."""

    def layer_names(self) -> list[str]:
        return list(self._writers())

    def survey(self, images: np.ndarray, layout: InputLayout) -> ProbeCall:
        writers = self._writers()
        names = list(dict.fromkeys([*writers, *self.outputs]))
        try:
            found = self._runner(names, layout)(images)
            if not self.fixed_batch and found.keys().isdisjoint(self.outputs):
                raise CallFailed
        except Exception as error:  # the runtimes' errors have no common base
            if self.fixed_batch:
                raise CallFailed(str(error)) from error
            self.fixed_batch = 1  # exports often claim any batch size, and reshape to one
            return self.survey(images, layout)
        scaled = {name for name in found if found[name].dtype.kind == "f" or name in self.quantised}

        def seen(name: str, channels_first: bool | None = None) -> ProbedTensor:
            rounding = rounding_of(found[name].itemsize, name in self.quantised)
            return ProbedTensor(name, self._real(name, found[name]), rounding, channels_first)

        weighted = {name for name, op in writers.items() if op.is_a(WEIGHTED) and len(op.inputs) == 1}
        taps = {}
        for name in filter(scaled.__contains__, writers):
            first = self.convolves_channels_first if writers[name].is_a("conv|pool") else None
            if name in weighted and (feeding := writers[name].inputs[0]) in scaled:
                taps[Tap(name, "input")] = seen(str(feeding), first)
            taps[Tap(name, "output")] = seen(name, first)
        outputs = {name: seen(name) for name in self.outputs if name in scaled}
        return ProbeCall(self.image, self.operations, taps, outputs, weighted, self.titles)

    def tensors_at(self, plan: TapPlan) -> dict[Tap, str]:
        writers = self._writers()
        return {t: str(writers[t.layer].inputs[0]) if t.side == "input" else t.layer for t in plan.taps}

    def after_fork(self) -> None:
        """Nothing but the readers has threads, and those are made again."""

    def reader(self, plan: TapPlan) -> Callable[[np.ndarray], Readout]:
        names, scores = self.tensors_at(plan), plan.scores
        profiled, before = names[plan.profile.tap], names[scores.before] if scores.before else scores.name
        run = self._runner(sorted({*names.values(), scores.name} - {self.image}), plan.layout)

        def read(batch: np.ndarray) -> Readout:
            found = run(batch)
            real = {name: self._real(name, found[name]) for name in {profiled, before, scores.name}}
            profile = real[profiled].mean(plan.profile.axes).reshape(len(batch), -1)
            logits = scores.logits(real[before], np)
            layers = [self._summary(names[s.tap], found[names[s.tap]], s) for s in plan.layers.values()]
            return Readout(profile, logits, real[scores.name], layers)

        return read

    def untouched(self, plan: TapPlan) -> Callable[[np.ndarray], np.ndarray]:
        run = self._runner([name := plan.scores.name], plan.layout)
        return lambda batch: self._real(name, run(batch)[name])

    def _writers(self) -> dict[str, Operation]:
        return {str(name): each for each in self.operations for name in each.outputs if name}

    def _runner(self, names: list[str], layout: InputLayout) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        """From any number of images, to the input and those of the tensors that have a row for each."""
        session = self.session(names)

        def run(images: np.ndarray) -> dict[str, np.ndarray]:
            batch = self._as_input(layout.arranged(images, np))
            size = self.fixed_batch or len(batch)
            padded = batch
            if spare := -len(batch) % size:
                padded = np.resize(batch, (len(batch) + spare, *batch.shape[1:]))
            results = [session(padded[start : start + size]) for start in range(0, len(padded), size)]
            if size == 1:  # a squeeze may have taken the batch axis too
                results = [[np.atleast_2d(x) if isinstance(x, np.ndarray) else x for x in r] for r in results]
            return {self.image: batch} | {
                name: (np.concatenate(parts) if len(parts) > 1 else parts[0])[: len(batch)]
                for name, parts in zip(names, zip(*results, strict=True), strict=True)
                if isinstance(parts[0], np.ndarray) and parts[0].shape[:1] == (size,)
            }

        return run

    def _as_input(self, batch: np.ndarray) -> np.ndarray:
        if self.image_type.kind != "f":
            scale, zero = self.quantised.get(self.image, (1.0, 0))
            limits = np.iinfo(self.image_type)
            batch = np.rint(batch / scale) + zero
            batch.clip(limits.min, limits.max, out=batch)
        return np.ascontiguousarray(batch, self.image_type)

    def _real(self, name: str, values: np.ndarray) -> np.ndarray:
        real, (scale, zero) = values.astype(np.float32, copy=False), self.quantised.get(name, (1.0, 0))
        return (real - zero) * scale if name in self.quantised else real

    def _summary(self, name: str, values: np.ndarray, spot: PooledTap) -> np.ndarray:
        summary = summarised(values, spot)
        if name in self.quantised:
            scale, zero = self.quantised[name]
            summary[:, : spot.width] -= zero
            summary *= scale
        return summary
