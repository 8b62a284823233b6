"""The detectors work on inputs that are no images, through a kind of input that keeps every default."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from neuroprofile import ErrorModel, Monitor, Trace
from neuroprofile.changes import kinds
from neuroprofile.data.duplicates import Duplicates

CENTRES = 2 * np.eye(3, 6)


@dataclass
class Rows(kinds.InputKind):
    """Rows of a table, with as much as the error model and the monitor ask for."""

    shape: tuple[int, ...]
    fill: float = 0.0

    # Only an audit calls these.
    read_set = read_new = check_inputs = for_audit = preview = shown = None

    @classmethod
    def load(cls, given, net):
        return np.asarray(given, np.float32)

    @classmethod
    def duplicates(cls, test, train):
        pairs = pd.DataFrame(columns=["position", "label", "match_set", "match_position", "match_label"])
        return Duplicates(n_test=len(test), pairs=pairs)

    @classmethod
    def describing(cls, inputs, *, fill=None):
        return cls(shape=inputs.shape[1:])

    @classmethod
    def from_arrays(cls, stored, *, fill):
        return cls(shape=tuple(stored["shape"].tolist()))

    def arrays(self):
        return {"shape": self.shape}

    def ood_inputs(self, most, seed):
        return np.random.default_rng(seed).uniform(-10, 10, (most, *self.shape)).astype(np.float32)


class NearestCentre:
    input_kind = "rows"

    def trace(self, rows):
        return Trace(rows, rows @ CENTRES.T)


@pytest.fixture(autouse=True)
def rows_are_a_kind(monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "rows", f"{__name__}:Rows")


def labelled_rows(seed):
    labels = np.arange(600) % 3
    return CENTRES[labels] + np.random.default_rng(seed).normal(size=(600, 6)), labels


@pytest.mark.filterwarnings("ignore:The error model falls back")
def test_an_error_model_ranks_the_errors_among_rows_and_is_stored(tmp_path):
    net = NearestCentre()
    ErrorModel(net).fit(*labelled_rows(0)).save(tmp_path / "errors.npz")
    errors = ErrorModel.load(tmp_path / "errors.npz", net)
    rows, labels = labelled_rows(1)
    is_wrong = (rows @ CENTRES.T).argmax(axis=1) != labels
    assert roc_auc_score(is_wrong, errors.risk(rows)) > 0.8
    with pytest.raises(ValueError, match=r"shape \(5,\), but the held-out ones have \(6,\)"):
        errors.risk(rows[:, :5])


def test_a_monitor_is_tuned_on_rows():
    net = NearestCentre()
    training, training_labels = labelled_rows(0)
    monitor = Monitor().fit(net.trace(training), training_labels).tune(net, *labelled_rows(1))
    rows, labels = labelled_rows(2)
    trace = net.trace(rows)
    assert roc_auc_score(trace.predictions != labels, monitor.score(trace)) > 0.8
