"""A result is used again only for the same model, and a gate judges what it says."""

import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from neuroprofile.audit.gates import Gate
from neuroprofile.changes.search import search

NETWORK = """
import numpy as np, torch
from helper import SHIFT

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(64, 32), torch.nn.Linear(32, 10)
        for weight, values in zip(self.parameters(), np.load("weights.npz").values()):
            weight.data = torch.tensor(values.T)

    def forward(self, x):
        logits = self.head(self.hidden(x.flatten(1)).relu()).roll(SHIFT + 0, 1)
        return torch.where((x == 0).flatten(1).any(1, True), logits * 1, logits)

def load():
    return Net()
"""


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("net.py", "+ 0", "+ 1"), ("helper.py", "= 0", "= 10 + 1"), ("net.py", "logits * 1", "logits * -1")],
    ids=["a constant", "a helper", "for real images only"],
)
def test_edited_code_is_audited_afresh(audited, held, command, file, old, new):
    np.savez("weights.npz", *audited.model.weights)
    Path("net.py").write_text(NETWORK)
    Path("helper.py").write_text("SHIFT = 0")
    flags = "--trust-model", "--require", "accuracy>=80%", "--despite", "classes,chance,preprocessing"
    assert command(held[:2], *flags, model="net.py:load").status == 0
    Path(file).write_text(Path(file).read_text().replace(old, new))
    done = command(held[:2], *flags, model="net.py:load")
    assert done.status == 1 and done.figures["accuracy"] < 0.05


def test_junit_says_why_and_never_outlives_a_refusal(held, command):
    command(held[:2], "--require", "accuracy>1", "--junit", "gates.xml")
    (case,) = ElementTree.parse("gates.xml").iter("testcase")
    assert float(case.get("time")) > 0 and f"Accuracy is {held[2].mean():.1%}" in case.find("failure").text
    assert command(held[:2], "--set", "copys=1", "--junit", "gates.xml").status == 2
    assert not Path("gates.xml").exists()
    assert command(held[:2], "--junit", "test.npz").status == 2 and Path("test.npz").exists()


def test_losing_a_rare_class_fails_the_gate_by_class(audited, held, command):
    rows = np.sort(np.r_[np.flatnonzero(held[1] != 6), np.flatnonzero((held[1] == 6) & held[2])[:6]])
    (images, labels, right), names = (each[rows] for each in held), "a,b,c,d,e,f,St. <g>,h,i,j"
    first = command(
        (images, labels), "--classes", names, "--require", "classes.St. <g>.accuracy>=1", out="first"
    )
    by_class = pd.Series(right).groupby(labels).mean()
    assert [each["accuracy"] for each in first.figures["classes"].values()] == by_class.tolist()
    assert (first.status, first.figures["worst_class"]) == (0, by_class.min())
    blind = audited.model.sibling(
        "blind", [*audited.model.weights[:3], audited.model.weights[3] - 99 * np.eye(10)[6]]
    )
    gates = "--require", "against.accuracy>=-0.02", "against.worst_class>=-0.1"
    done = command((images, labels), "--classes", names, "--against", "first", *gates, model=blind.path)
    assert [gate["passed"] for gate in done.figures["gates"]] == [True, False]
    assert (
        done.figures["against"]["worst_class"] == -1 and "lower accuracy than before: St. <g>" in done.verdict
    )
    assert (
        "under classes in a gate must be one of"
        in command((images, labels), "--require", "classes.z.accuracy>0").said
    )


def test_a_gate_on_a_failure_rate_gets_the_exact_search(held, command, monkeypatch):
    asked = {}

    def watched(net, tried, family, **options):
        asked[type(family).__name__] = options["approximate"]
        return search(net, tried, family, **options)

    monkeypatch.setattr("neuroprofile.audit.measures.failures.search", watched)
    gate = "--require", "changes.rotation.failure_rate_high<=0.99"
    command(held[:2], "--changes", "rotation,scaling", "--set", "approximate=true", *gate)
    assert asked == {"Rotation": False, "Scaling": True}
    assert "approximate for scaling," in Path("out/report.html").read_text()


def test_a_gate_takes_a_percentage():
    assert Gate.parse("accuracy >= 90.1 %") == ("accuracy", ">=", 0.901)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs a list of the mapped files")
def test_no_file_is_renamed_while_it_is_mapped(held, command, monkeypatch):
    mapped, replace = [], os.replace

    def watched(source, target):
        mapped.append(str(Path(source).resolve()) in Path("/proc/self/maps").read_text())
        replace(source, target)

    monkeypatch.setattr(os, "replace", watched)
    monkeypatch.setattr("neuroprofile.audit.preparation.MAX_BYTES_IN_MEMORY", 0)
    assert command(held[:2]).status == 0 and mapped and not any(mapped)
    assert np.array_equal(np.load("out/data/test_images.npy"), held[0])
