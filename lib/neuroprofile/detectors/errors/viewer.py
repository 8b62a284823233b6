"""Running images through the network that an error model belongs to, and refusing any other."""

from typing import NamedTuple

import numpy as np

from neuroprofile.arrays import Array, batches, require_finite
from neuroprofile.changes.geometric import Fill
from neuroprofile.detectors.errors.reading import Reading, Sketch, layers_in, read
from neuroprofile.detectors.errors.views import viewed
from neuroprofile.progress import progress
from neuroprofile.trace import Signature, Trace, Traceable, joined


class Viewer(NamedTuple):
    net: Traceable
    signature: Signature
    sketches: list[Sketch]
    fill: Fill

    @classmethod
    def fit(cls, net: Traceable, sample: Array, fill: Fill, seed: int) -> "Viewer":
        trace = joined([net.trace(sample[part]) for part in batches(sample.shape)])
        return cls(
            net,
            trace.signature,
            [Sketch.fit(values, seed) for values in layers_in(trace, trace.layers)],
            fill,
        )

    def read(self, images: Array, view: str, description: str | None = None) -> Reading:
        with progress(description, len(images)) as bar:
            parts = []
            for part in self.signature.batches(images.shape):
                parts.append(self.read_batch(images[part], view, part.start))
                bar.update(part.stop - part.start)
        return Reading.end_to_end(parts)

    def read_batch(self, batch: np.ndarray, view: str, first_row: int) -> Reading:
        require_finite(batch, "Images", first_row)
        return self.read_trace(self.net.trace(viewed(batch, view, self.fill)), first_row)

    def read_trace(self, trace: Trace, first_row: int) -> Reading:
        self.signature.require(trace.signature, "the error model")
        return read(trace, layers_in(trace, self.signature.layers, first_row), self.sketches)
