"""Files written in format version 1, with the answers that they gave then. Never write them again."""

from pathlib import Path

import numpy as np
import pytest

from neuroprofile import Monitor, ProfileModel, Trace
from neuroprofile.changes.suite import Suite

STORED = Path(__file__).parent / "version_1"
ANSWERS = dict(np.load(STORED / "answers.npz"))


def test_profiles_give_the_same_distances():
    distances = ProfileModel.load(STORED / "profiles.npz").distance(ANSWERS["activations"], ["bag"] * 20)
    assert distances == pytest.approx(ANSWERS["distance"])


def test_a_monitor_gives_the_same_scores_and_p_values():
    monitor, trace = Monitor.load(STORED / "monitor.npz"), Trace(ANSWERS["activations"], ANSWERS["logits"])
    assert monitor.score(trace) == pytest.approx(ANSWERS["score"], abs=1e-4)
    assert monitor.p_value(trace) == pytest.approx(ANSWERS["p_value"])


def test_a_suite_keeps_its_cases():
    suite = Suite.load(STORED / "suite.npz")
    assert (suite.class_names, suite.preprocess["scale"]) == (["coat", "bag"], 1 / 255)
    assert suite.images.ravel().tolist() == list(range(8))
    assert suite.cases.iloc[0].tolist() == [5, "rotation", 0, 1, -3, 0, 0, 1, 1, 3, 12.5, ""]  # no file
