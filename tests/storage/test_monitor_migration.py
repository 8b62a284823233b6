import json
from pathlib import Path

import numpy as np

from neuroprofile import Monitor
from neuroprofile.storage.migrations.monitor import to_current

VERSION_1 = Path(__file__).parents[1] / "formats/version_1/monitor.npz"


def test_an_old_monitor_gains_every_array_that_a_new_one_stores(tmp_path):
    Monitor.load(VERSION_1).save(tmp_path / "monitor.npz")
    current = np.load(tmp_path / "monitor.npz")
    migrated = to_current(np.load(VERSION_1))
    for name in set(current) - {"format_version"}:
        assert np.array_equal(migrated[name], current[name]), name


def test_a_file_without_a_signature_gets_one_of_unknown_identity():
    migrated = to_current({"format_version": np.array(1), "rest": np.zeros(7), "n_classes": np.array(3)})
    assert json.loads(str(migrated["signature"])) == ["", 7, 3, {}]


def test_the_class_mean_stands_in_only_for_prototypes_that_are_missing():
    stored = {
        "format_version": np.array(2),
        "signature": np.array("[]"),
        "mean_0": np.zeros(2),
        "prototypes_0": np.eye(2),
        "layer_1_mean_10": np.array([3.0, 4.0]),
    }
    migrated = to_current(stored)
    assert migrated["prototypes_0"].tolist() == [[1, 0], [0, 1]]
    assert migrated["layer_1_prototypes_10"].tolist() == [[3, 4]]
    assert "layer_1_prototypes_10" not in stored
