"""An audit with many classes: its memory, and the refusal of one that cannot fit."""

import tracemalloc

import numpy as np
import pytest

from neuroprofile import Audit
from neuroprofile.audit import memory

QUICK = {"input_scale": 1 / 255, "changes": ["noise"], "copies": 100, "errors_size": 50, "search_size": 2}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def with_more_outputs(model, n_outputs):
    """The same model, with further classes that it never predicts."""
    first, bias, second, last = model.weights
    more = n_outputs - len(last)
    weights = [first, bias, np.pad(second, [(0, 0), (0, more)]), np.pad(last, (0, more), constant_values=-30)]
    return model.sibling(f"{n_outputs} outputs", weights).path


def test_an_audit_that_cannot_fit_is_refused_before_its_first_step(audited, held, tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(memory, "CONTAINER_LIMITS", [limit])
    limit.write_text("10000000\n")
    with pytest.raises(ValueError, match=r"GB of memory for 4\d\d inputs, .* and 5,000 classes.*test_size"):
        Audit.run(with_more_outputs(audited.model, 5000), held[:2], out=tmp_path / "out", **QUICK)
    assert not (tmp_path / "out/traces").exists()
    limit.write_text("max\n")
    memory.require_memory(n_inputs=500, n_outputs=5000, n_histograms=320)
    with pytest.raises(ValueError, match="16000000"):
        memory.require_memory(n_inputs=10**9, n_outputs=10**6, n_histograms=0)


@pytest.mark.release
def test_the_size_of_imagenets_validation_set_takes_four_copies_of_the_logits(audited):
    generator = np.random.default_rng(0)
    rows = generator.integers(900, len(audited.images), 50_000)
    images = generator.normal(audited.images[rows], 40).clip(0, 255).astype(np.uint8)
    tracemalloc.start()
    try:
        Audit.run(with_more_outputs(audited.model, 1000), (images, audited.labels[rows]), input_scale=1 / 255)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < memory.BYTES_PER_LOGIT * 59_000 * 1000 + 2e8 < 1.2e9
