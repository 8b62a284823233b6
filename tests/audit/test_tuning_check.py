"""An audit keeps the monitor's fixed weights where tuned ones detect its failures less well."""

from types import SimpleNamespace

import numpy as np
import pytest

from neuroprofile import Audit, Monitor, Trace
from neuroprofile.audit.measures import monitoring
from neuroprofile.audit.outcomes import Traced
from neuroprofile.detectors.monitor import without_logits

LABELS = np.arange(400) % 2


def toy_trace(predictions, margins, seed):
    """The activations are typical of the predicted class, so that only the margin can give a failure away."""
    patterns = np.array([[1, 1, 0, 0], [0, 0, 1, 1]])
    generator = np.random.default_rng(seed)
    activations = patterns[predictions] * generator.normal(1, 0.1, (len(predictions), 4))
    return Trace(activations, np.eye(2)[predictions] * (margins * generator.uniform(1, 2, 400))[:, None])


def test_the_monitor_that_misses_the_failures_of_the_given_rows_loses():
    clean = toy_trace(LABELS, 5, seed=0)
    is_early = np.arange(400) < 200
    # The early rows' copies are narrowly wrong, and the others' are right.
    copies = toy_trace(np.where(is_early, 1 - LABELS, LABELS), 0.01, seed=1)
    each_once = SimpleNamespace(places=np.arange(400))
    traces = {"unchanged": clean, "rotation": copies}
    traced = Traced(dict.fromkeys(traces, each_once), traces, training=None, is_fitting=np.ones(400, bool))
    sees_margins = Monitor().fit(clean, LABELS)
    blind = without_logits(sees_margins)

    assert monitoring.tuning_hurts(blind, sees_margins, traced, LABELS, np.arange(200))
    assert not monitoring.tuning_hurts(sees_margins, blind, traced, LABELS, np.arange(200))
    assert not monitoring.tuning_hurts(blind, sees_margins, traced, LABELS, np.arange(200, 400))


@pytest.mark.parametrize("hurts", [False, True])
def test_the_stored_monitor_is_tuned_unless_that_hurts(hurts, audited, tmp_path, monkeypatch):
    monkeypatch.setattr(monitoring, "tuning_hurts", lambda *_: hurts)
    test = audited.images[900:], audited.labels[900:]
    train = audited.images[:900], audited.labels[:900]
    settings = {"input_scale": 1 / 255, "changes": ["noise"], "search_size": 2, "copies": 300, "views": 0}
    Audit.run(audited.model.path, test, train=train, out=tmp_path, **settings)
    assert ("weights: tuned" in repr(Monitor.load(tmp_path / "monitor.npz"))) != hurts
