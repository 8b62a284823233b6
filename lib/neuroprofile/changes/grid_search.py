"""The two ways in which the failure search walks through a family's grid: exhaustively, or coarse-to-fine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy

from neuroprofile.arrays import Array
from neuroprofile.changes.families import PARAMETERS, Batch, Change, Family, StrengthFamily
from neuroprofile.trace import Trace, Traceable, label_margin

# A detector as the search sees it: from a trace to a mask of the inputs that it flags.
Flagger = Callable[[Trace], np.ndarray]

# Steps are grouped until they have this many input values, since a small call to the network is mostly overhead.
VALUES_IN_A_CALL = 2**17
# Detectors have a larger overhead for each call.
VALUES_IN_A_CALL_WITH_DETECTORS = 2**21
# The next two were chosen by trial, on other images and another network than the benchmark's.
# The coarse pass tries one step in this many.
COARSE_SPACING = 7
# The fine pass tries a step where the interpolated margin is under this share of the median clean margin.
MARGIN_SLACK = 0.1
# A text, or a row of a few features, counts as so many values, since its trace takes about that much room.
MIN_VALUES_IN_AN_INPUT = 512


def values_in(inputs: Array) -> int:
    """The size of one input, by which a search makes its batches."""
    return max(MIN_VALUES_IN_AN_INPUT, math.prod(inputs.shape[1:]))


@dataclass
class GridSearch:
    """The search for the mildest failures of one batch of inputs. A *step* is a row number of the grid.

    Attributes:
        net: the network.
        batch: the inputs.
        logits: (inputs, classes), before any transformation.
        family: applies the steps.
        grid: the family's, mildest first.
        flaggers: a failure counts for a flagger only if the flagger misses it. None misses all.
        failing_inputs: (flaggers, inputs, ...), to be filled with each mildest failure, or None.
        steps: (flaggers, inputs), the step of the mildest failure so far, or the grid's length if there is none.
        predictions: (flaggers, inputs), the wrong prediction at that step.
    """

    net: Traceable
    batch: Batch
    logits: np.ndarray
    family: Family
    grid: pd.DataFrame
    flaggers: Sequence[Flagger | None]
    failing_inputs: np.ndarray | None

    def __post_init__(self) -> None:
        self._changes = list(self.grid.itertuples(index=False))
        self._is_correct = self.logits.argmax(axis=1) == self.batch.labels
        self.steps = np.full((len(self.flaggers), len(self.logits)), len(self.grid))
        self.predictions = np.zeros_like(self.steps)

    def exhaustive(self) -> None:
        """Try every step in order, on each input until it has failed."""
        self._try(np.arange(len(self.grid)), self._could_be_mildest)

    def coarse_to_fine(self) -> None:
        """Try a few well-spread steps, and then the others only where a failure seems near.

        An input's margin is its label's logit minus the best other logit, so it is negative for a failure. The
        margins at the coarse steps are interpolated over the grid with linear radial basis functions.
        """
        points = self._grid_points()
        coarse = _farthest_points(points, max(2, len(points) // COARSE_SPACING))
        # The appended strength stands for no failure.
        strengths = np.append(self.grid["strength"].abs(), np.inf)
        # An input that failed one way is still tried the other way, where a milder failure may lie.
        coarse_margins = self._try(coarse, lambda step: strengths[self.steps.max(axis=0)] >= strengths[step])

        clean_margins = label_margin(self.logits, self.batch.labels)
        known_margins = np.column_stack([clean_margins, np.nan_to_num(coarse_margins, nan=0.0)])
        known_points = np.vstack([np.zeros(points.shape[1]), points[coarse]])
        # Interpolating the identity gives (steps, known points) weights, which serve every input.
        weights = scipy.interpolate.RBFInterpolator(known_points, np.eye(len(known_points)), kernel="linear")(
            points
        )
        slack = MARGIN_SLACK * np.median(clean_margins[self._is_correct]) if self._is_correct.any() else 0.0
        fine = np.setdiff1d(np.arange(len(points)), coarse)
        self._try(fine, lambda step: self._could_be_mildest(step) & (known_margins @ weights[step] < slack))

    def _could_be_mildest(self, step: int) -> np.ndarray:
        """A mask of the inputs that, for some flagger, have no failure yet at this step or a milder one."""
        return self.steps.max(axis=0) > step

    def _grid_points(self) -> np.ndarray:
        """(steps, parameters): the grid around an origin of no change, with each axis scaled to end at 1."""
        if isinstance(self.family, StrengthFamily):
            offsets = self.grid[["strength"]].to_numpy()
        else:
            offsets = self.grid[PARAMETERS].to_numpy() - Change()
        return offsets / np.maximum(abs(offsets).max(axis=0), 1e-12)

    def _try(self, steps: np.ndarray, inputs_for: Callable[[int], np.ndarray]) -> np.ndarray:
        """Try `steps` in order, each on the correct inputs in the mask `inputs_for(step)`, and record the failures.

        Returns the margins, (inputs, steps), with NaN for what was not tried.
        """
        margins = np.full((len(self.logits), len(steps)), np.nan, np.float32)
        call_size = VALUES_IN_A_CALL_WITH_DETECTORS if any(self.flaggers) else VALUES_IN_A_CALL
        waiting: list[tuple[np.ndarray, ...]] = []
        for column, step in enumerate(steps):
            rows = np.flatnonzero(self._is_correct & inputs_for(step))
            if len(rows):
                transformed = self.family.apply(self.batch.some(rows), self._changes[step])
                waiting.append((rows, np.full(len(rows), column), transformed))
            is_last = column == len(steps) - 1
            n_values = sum(len(rows) for rows, _, _ in waiting) * values_in(self.batch.images)
            if waiting and (is_last or n_values >= call_size):
                rows, columns, transformed = map(np.concatenate, zip(*waiting, strict=True))
                waiting.clear()
                trace = self.net.trace(transformed)
                margins[rows, columns] = label_margin(trace.logits, self.batch.labels[rows])
                self._record_failures(trace, transformed, rows, steps[columns])
        return margins

    def _record_failures(
        self, trace: Trace, transformed: np.ndarray, rows: np.ndarray, steps: np.ndarray
    ) -> None:
        """`transformed` has the batch's inputs `rows` under the ascending `steps`, and `trace` is theirs."""
        predictions = trace.predictions
        is_wrong = predictions != self.batch.labels[rows]
        for number, flagger in enumerate(self.flaggers):
            failures = np.flatnonzero(is_wrong & (steps < self.steps[number, rows]))
            if flagger and len(failures):
                failures = failures[~flagger(trace[failures])]
            _, first_of_each_input = np.unique(rows[failures], return_index=True)
            mildest = failures[first_of_each_input]
            self.steps[number, rows[mildest]] = steps[mildest]
            self.predictions[number, rows[mildest]] = predictions[mildest]
            if self.failing_inputs is not None:
                self.failing_inputs[number, rows[mildest]] = transformed[mildest]


def _farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Farthest-point sampling from the origin: the ascending indices of up to `count` well-spread points."""
    distances = np.linalg.norm(points, axis=1)
    chosen: list[int] = []
    while len(chosen) < count and distances.max() > 0:
        chosen.append(int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(points - points[chosen[-1]], axis=1))
    return np.sort(np.array(chosen, dtype=np.int64))
