"""What ONNX and TFLite share: a fixed graph whose tensors have names, and may be quantised."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from neuroprofile.models.base import (
    HALF_PRECISION,
    Layout,
    Model,
    Plan,
    Readout,
    Seen,
    ShapeMismatch,
    Spot,
    Survey,
    Tap,
)
from neuroprofile.models.flow import WEIGHTED, Operation, downstream

Session = Callable[[np.ndarray], list[np.ndarray]]
_QUANTISED_ROUNDING = 2 / 256


class Quantisation(NamedTuple):
    scale: float
    zero: int


class GraphModel(Model):
    """A layer is named by the tensor that it gives. `fixed_batch` is the only batch size that the graph takes."""

    image: str
    image_type: np.dtype
    outputs: list[str]
    operations: list[Operation]
    quantised: dict[str, Quantisation]
    fixed_batch: int | None
    convolves_channels_first: bool

    @abstractmethod
    def session(self, tensors: Sequence[str]) -> Session:
        """From a batch of inputs, to these tensors as the graph holds them."""

    def layer_names(self) -> list[str]:
        return list(self._writers())

    def survey(self, images: np.ndarray, layout: Layout) -> Survey:
        writers = self._writers()
        names = list(dict.fromkeys([*writers, *self.outputs]))
        try:
            found = self._runner(names, layout)(images)
            if not self.fixed_batch and found.keys().isdisjoint(self.outputs):
                raise ShapeMismatch
        except Exception as error:  # the runtimes' errors have no common base
            if self.fixed_batch:
                raise ShapeMismatch(str(error)) from error
            self.fixed_batch = 1  # exports often claim any batch size, and reshape to one
            return self.survey(images, layout)
        seen = {
            name: Seen.of(name, self._real(name, values), self._rounding(name, values))
            for name, values in found.items()
            if values.dtype.kind == "f" or name in self.quantised
        }
        weighted = {name for name, op in writers.items() if op.is_a(WEIGHTED) and len(op.inputs) == 1}
        taps = {}
        for name in filter(seen.__contains__, writers):
            first = self.convolves_channels_first if writers[name].is_a("conv|pool") else None
            if name in weighted and (feeding := writers[name].inputs[0]) in seen:
                taps[Tap(name, "input")] = seen[str(feeding)]._replace(channels_first=first)
            taps[Tap(name, "output")] = seen[name]._replace(channels_first=first)
        outputs = {name: seen[name] for name in self.outputs if name in seen}
        return Survey(self.image, self.operations, taps, outputs, weighted)

    def reader(self, plan: Plan) -> Callable[[np.ndarray], Readout]:
        writers, scores = self._writers(), plan.scores
        names = {
            tap: str(writers[tap.layer].inputs[0]) if tap.side == "input" else tap.layer for tap in plan.taps
        }
        run = self._runner(sorted({*names.values(), scores.name} - {self.image}), plan.layout)

        def read(batch: np.ndarray) -> Readout:
            found = run(batch)

            def real(name: str) -> np.ndarray:
                return self._real(name, found[name])

            profile = real(names[plan.profile.tap]).mean(plan.profile.axes).reshape(len(batch), -1)
            logits = scores.logits(real(names[scores.before] if scores.before else scores.name), np)
            layers = [self._summary(names[s.tap], found[names[s.tap]], s) for s in plan.layers.values()]
            return Readout(profile, logits, real(scores.name), layers)

        return read

    def _writers(self) -> dict[str, Operation]:
        return {
            str(name): each
            for each in downstream(self.operations, self.image)
            for name in each.outputs
            if name
        }

    def _runner(self, names: list[str], layout: Layout) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        """From any number of images, to the input and those of the tensors that have a row for each."""
        session = self.session(names)

        def run(images: np.ndarray) -> dict[str, np.ndarray]:
            batch = self._as_input(layout.arranged(images, np))
            size = self.fixed_batch or len(batch)
            padded = (
                batch
                if len(batch) % size == 0
                else batch[np.arange(-(-len(batch) // size) * size) % len(batch)]
            )
            results = [session(padded[start : start + size]) for start in range(0, len(padded), size)]
            if size == 1:  # a squeeze may have taken the batch axis too
                results = [
                    [np.atleast_2d(x) if isinstance(x, np.ndarray) else x for x in each] for each in results
                ]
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
            batch = batch / scale
            np.rint(batch, out=batch)
            batch += zero
            batch.clip(limits.min, limits.max, out=batch)
        return np.ascontiguousarray(batch, self.image_type)

    def _real(self, name: str, values: np.ndarray) -> np.ndarray:
        real = values.astype(np.float32, copy=False)
        return (real - known.zero) * known.scale if (known := self.quantised.get(name)) else real

    def _rounding(self, name: str, values: np.ndarray) -> float:
        return _QUANTISED_ROUNDING if name in self.quantised else HALF_PRECISION * (values.itemsize == 2)

    def _summary(self, name: str, values: np.ndarray, spot: Spot) -> np.ndarray:
        from neuroprofile.models.base import summarised

        summary = summarised(values, spot)
        if known := self.quantised.get(name):
            summary[:, : spot.width] -= known.zero
            summary *= known.scale
        return summary


def only_input(names: list[str]) -> str:
    if len(names) != 1:
        raise ValueError(f"The model has {len(names)} inputs. It must take images and nothing else.")
    return names[0]
