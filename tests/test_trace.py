import math

import numpy as np
import pytest

from neuroprofile import Trace
from neuroprofile.arrays import Rows
from neuroprofile.trace import Signature, same_model

ACTIVATIONS = np.arange(6.0).reshape(3, 2)
LOGITS = np.array([[0, math.log(3), -1000], [5, 1, 4], [0, 0, 1000]])


def test_probabilities_predictions_and_gaps_by_hand():
    trace = Trace(ACTIVATIONS, LOGITS)
    assert trace.probabilities[[0, 2]] == pytest.approx(np.array([[0.25, 0.75, 0], [0, 0, 1]]))
    assert trace.predictions.tolist() == [1, 0, 2]
    assert trace.logit_gap == pytest.approx([math.log(3), 1, 1000])


@pytest.mark.parametrize("logits", [[2, -1, 3], [[2], [-1], [3]]])
def test_one_logit_is_two_classes(logits):
    assert Trace(ACTIVATIONS, logits).logits.tolist() == [[0, 2], [0, -1], [0, 3]]


@pytest.mark.parametrize("probabilities", [[[0.8, 0.2], [0, 1], [0.5, 0.5]], [0.2, 1, 0.5]])
def test_probabilities_stand_in_for_logits(probabilities):
    trace = Trace.from_probabilities(ACTIVATIONS, probabilities, identity="second version")
    assert trace.signature.identity == "second version"
    assert trace.probabilities == pytest.approx(np.array([[0.8, 0.2], [0, 1], [0.5, 0.5]]))


def test_logits_are_not_taken_for_probabilities():
    with pytest.raises(ValueError, match="For logits, call Trace itself"):
        Trace.from_probabilities(ACTIVATIONS, LOGITS)


@pytest.mark.parametrize(
    ("activations", "logits", "message"),
    [
        (ACTIVATIONS[:2], LOGITS, r"not \(2, 2\) and \(3, 3\)"),
        (ACTIVATIONS[:, 0], LOGITS, r"not \(3,\) and \(3, 3\)"),
        (ACTIVATIONS, [[0, 1], [0, np.nan], [np.inf, 0]], "first in row 1"),
        (ACTIVATIONS.astype(str), LOGITS, "must be numbers"),
    ],
)
def test_bad_arrays_are_refused(activations, logits, message):
    with pytest.raises(ValueError, match=message):
        Trace(activations, logits)


@pytest.mark.parametrize(
    ("choice", "rows"), [(-1, [2]), (slice(1, None), [1, 2]), ([2, 0], [2, 0]), ([True, False, True], [0, 2])]
)
def test_choosing_rows(choice, rows):
    part = Trace(ACTIVATIONS, LOGITS)[choice]
    assert np.array_equal(part.activations, ACTIVATIONS[rows])
    assert np.array_equal(part.logits, LOGITS[rows])


def test_rows_of_a_trace_on_disk_stay_there(tmp_path):
    np.save(tmp_path / "activations.npy", ACTIVATIONS)
    part = Trace(np.load(tmp_path / "activations.npy", mmap_mode="r"), LOGITS)[[2, 0]][1:]
    assert isinstance(part.activations, Rows)
    assert np.asarray(part.activations).tolist() == [[0, 1]]


def test_the_summary_describes_even_an_empty_trace():
    trace = Trace(ACTIVATIONS, [[0, 1], [0, 1], [1, 0]])
    assert "class 1 (67%)" in repr(trace)
    assert "neurons" in repr(trace[:0])


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ("abc-9f:8x8x1;0.01,5,-1.009;0.1,50,2.05", True),
        ("abc-9f:8x8x1;0.01,5,-1.011;0.1,50,2", False),
        ("abc-9f:8x8x1;0.02,5,-1.011;0.1,50,2", True),
        ("abd-9f:8x8x1;0.01,5,-1;0.1,50,2", False),
        ("abc-9f:9x9x1;0.01,7,3;0.1,70,4", True),
        ("abc-9e:8x8x1;0.01,5,-1;0.1,50,2", False),
        ("abc", True),
        ("abc-0123456789abcdef", True),
        ("abd-0123456789abcdef", False),
        ("", False),
    ],
)
def test_identities_are_compared_by_hash_and_within_each_probes_tolerance(other, same):
    other = other and 61 * "0" + other
    ours = 61 * "0" + "abc-9f:8x8x1;0.01,5,-1;0.1,50,2"
    assert same_model(ours, other) == same_model(other, ours) == same


def test_an_unknown_identity_passes_and_a_users_own_is_compared_whole():
    fitted = Signature("resnet-v1", 2, 3, {})
    for identity in ("", "resnet-v1"):
        fitted.require_identity(identity, "the monitor")
    with pytest.raises(ValueError, match="not the model that the monitor was fitted on"):
        fitted.require_identity("resnet-v2", "the monitor")
