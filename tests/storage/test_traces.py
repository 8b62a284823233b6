"""Traces that are written to disk a batch at a time."""

import numpy as np
import pytest

from neuroprofile import Trace
from neuroprofile.storage.traces import trace_into


class Doubling:
    def trace(self, rows):
        return Trace(2 * rows[:, :5], rows[:, :3], layers={"whole": rows[:, ::-1]})


@pytest.mark.parametrize("n_rows", [0, 1, 700])
def test_the_files_hold_the_whole_trace_and_replace_earlier_ones(n_rows, tmp_path):
    rows = np.random.default_rng(0).normal(size=(n_rows, 10_000))
    assert n_rows < 700 or len(list(Doubling().trace(rows).signature.batches(rows.shape))) > 1
    earlier = trace_into(lambda part: tmp_path / f"{part}.npy", Doubling(), np.ones((9, 10_000)))

    trace = trace_into(lambda part: tmp_path / f"{part}.npy", Doubling(), rows)

    np.testing.assert_array_equal(np.load(tmp_path / "activations.npy"), np.float32(2 * rows[:, :5]))
    np.testing.assert_array_equal(trace.logits, np.float32(rows[:, :3]))
    np.testing.assert_array_equal(trace.layers["whole"], np.float32(rows[:, ::-1]))
    assert earlier.activations.tolist() == [[2] * 5] * 9
