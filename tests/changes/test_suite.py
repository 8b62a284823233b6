from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from neuroprofile import Classifier, Rotation, Trace
from neuroprofile.changes.search import search
from neuroprofile.changes.suite import CASE_COLUMNS, Suite
from neuroprofile.cli import main
from neuroprofile.data.dataset import Split
from neuroprofile.models.keras import keras

NAMES = ["<b>x", "=1+1", "bell\a"]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")


@pytest.fixture
def saved(toy, tmp_path):
    """A suite of a model's rotation failures, that model, and one that always says class 0."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((12, 10, 1)), keras.layers.Flatten(), keras.layers.Dense(3)])
    model.set_weights(
        [model.get_weights()[0] - model.get_weights()[0].mean(axis=0), np.array([0.1, 0, -0.1])]
    )
    net, images = Classifier(model, input_scale=1 / 255), toy[1]
    found = search(net, Split(images, net.predict(images), np.arange(len(images))), Rotation(), fill=0)
    suite = Suite(
        found.images,
        found.table.assign(family="rotation", distance=np.nan),
        NAMES,
        net.preprocess.departures(),
    ).confirmed(net)
    suite.save(tmp_path / "suite.npz")
    model.save(tmp_path / "own.keras")
    model.set_weights([np.zeros((120, 3)), np.array([1.0, 0, 0])])
    model.save(tmp_path / "zero.keras")
    return suite


def replay(folder, model, *flags):
    return main(["replay", str(folder / "suite.npz"), "--model", str(folder / model), *map(str, flags)])


def test_a_suite_comes_back_whole(saved, tmp_path):
    loaded = Suite.load(tmp_path / "suite.npz")
    assert len(saved.cases) > 20 and np.array_equal(loaded.images, saved.images)
    assert (loaded.class_names, loaded.preprocess["scale"]) == (NAMES, 1 / 255)
    pd.testing.assert_frame_equal(loaded.cases, saved.cases[list(CASE_COLUMNS)].assign(file=""))


def test_every_saved_failure_fails_again_with_its_own_model(saved, tmp_path, capsys):
    assert replay(tmp_path, "own.keras") == 0
    assert f"{len(saved.cases)} of {len(saved.cases)} cases fail (100.0%)" in capsys.readouterr().out
    assert replay(tmp_path, "own.keras", "--max-failure-rate", 0.99) == 1
    assert replay(tmp_path, "own.keras", "--max-failure-rate", 0.99, "--input-scale", "1/255000") == 0


def test_the_gate_and_the_junit_file_count_what_another_model_gets_wrong(saved, tmp_path, capsys):
    wrong = int((saved.cases.label != 0).sum())
    rate = wrong / len(saved.cases)
    assert replay(tmp_path, "zero.keras", "--max-failure-rate", rate) == 0
    assert (
        replay(tmp_path, "zero.keras", "--max-failure-rate", rate - 0.001, "--junit", tmp_path / "out.xml")
        == 1
    )
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["rotation", str(len(saved.cases)), str(wrong), f"{rate:.1%}"] in lines
    assert ["0", "<b>x", str(len(saved.cases) - wrong), "0", "0.0%"] in lines
    root = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert (len(root.findall(".//testcase")), len(root.findall(".//failure"))) == (len(saved.cases), wrong)
    assert root.get("failures") == str(wrong) and root.find(".//failure").get("message").endswith("got <b>x")


def test_an_empty_suite_is_no_gate(saved, tmp_path, capsys):
    Suite(saved.images[:0], saved.cases[:0], NAMES, {}).save(tmp_path / "suite.npz")
    assert replay(tmp_path, "own.keras", "--max-failure-rate", 0) == 2
    assert "would test nothing" in capsys.readouterr().err
    assert replay(tmp_path, "own.keras") == 0
    assert "no cases" in capsys.readouterr().out


def test_a_failure_by_a_hair_is_not_kept():
    class Given:
        def trace(self, images):
            return Trace(images[:, 0, :, 0], images[:, 0, :, 0])

    logits = np.array([[0, 1], [0, 1e-6], [1, 0]])
    suite = Suite(logits[:, None, :, None], pd.DataFrame({"source": [7, 8, 9], "label": 0}), ["a", "b"], {})
    assert suite.confirmed(Given()).cases.source.tolist() == [7]
    assert suite.confirmed(logits).cases.source.tolist() == [7]


def test_bad_input_exits_2_and_names_its_cause(saved, tmp_path, capsys):
    keras.Sequential([keras.Input((120,)), keras.layers.Dense(5)]).save(tmp_path / "five.keras")
    for arguments, message in [
        (["five.keras"], "5 outputs, but the suite has 3 classes"),
        (["own.keras", "--max-failure-rate", 5], "at least 0 and under 1"),
        (["own.keras", "--max-failure-rate", 1], "under 1, not 1"),
        (["own.keras", "--input-scale", "1/0"], "input_scale cannot be '1/0'"),
    ]:
        assert replay(tmp_path, *arguments) == 2
        assert message in capsys.readouterr().err
    np.savez(tmp_path / "newer.npz", **dict(np.load(tmp_path / "suite.npz")) | {"format_version": 99})
    with pytest.raises(ValueError, match="Upgrade"):
        Suite.load(tmp_path / "newer.npz")


@pytest.mark.release
def test_a_search_of_large_images_tries_all_and_its_suite_keeps_what_memory_holds(toy_dataset):
    class Corner:
        def trace(self, images):
            return Trace(np.ones((len(images), 1)), 1.0 - 2 * (images[:][:, 0, 0] > 0.9))

    images = np.broadcast_to(np.uint8(1), (40, 1024, 1024, 1))
    found = search(Corner(), Split(images, np.zeros(40, int), np.arange(40)), Rotation(limit=1), fill=0)
    suite = Suite.collect({"rotation": found}, {"rotation": np.zeros(40)}, toy_dataset).held()
    assert found.failed.all() and not isinstance(found.images, np.ndarray)
    assert len(suite) == len(suite.images) == 32 and suite.cases.source.iloc[[0, -1]].tolist() == [0, 39]
