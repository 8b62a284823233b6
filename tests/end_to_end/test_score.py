import io

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from neuroprofile import Classifier, ErrorModel, Monitor
from neuroprofile.cli import main
from neuroprofile.models.keras import keras
from neuroprofile.serving.watch.batch import _repeats
from neuroprofile.study.builtin import FASHION_CLASSES
from neuroprofile.study.manifest import RunManifest


@pytest.fixture
def images(quick_run, tmp_path):
    """The run's test images in a file of their own, without labels."""
    np.save(tmp_path / "new.npy", np.load(quick_run / "data/test_images.npy"))
    return tmp_path / "new.npy"


def test_a_moved_run_gives_its_test_images_their_own_distances(run_copy, images, tmp_path):
    assert main(["score", str(run_copy), str(images), "--out", str(tmp_path / "scores.csv")]) == 0
    scores = pd.read_csv(tmp_path / "scores.csv")
    logits = np.load(run_copy / "traces/test_logits.npy").astype(float)
    assert list(scores)[:6] == ["source", "prediction", "class_name", "confidence", "distance", "percentile"]
    assert scores.source.tolist() == list(range(len(logits)))
    assert scores.class_name.tolist() == [FASHION_CLASSES[k] for k in logits.argmax(axis=1)]
    assert scores.confidence.tolist() == pytest.approx(
        np.exp(logits).max(axis=1) / np.exp(logits).sum(axis=1)
    )

    own = pd.read_csv(run_copy / "tables/distances.csv").query("set == 'test'")
    places = np.searchsorted(np.load(run_copy / "data/test_rows.npy"), own.source)
    assert scores.distance[places].tolist() == pytest.approx(own.distance.tolist())
    for row in scores.dropna(subset="distance").itertuples():
        expected = 100 * (own.distance[own.prediction == row.prediction] <= row.distance).mean()
        assert row.percentile == pytest.approx(expected, nan_ok=True)


def test_p_values_rank_each_image_among_the_calibration_images(quick_run, images, capsys):
    assert main(["score", str(quick_run), str(images), "--false-alarm-rate", "0.2"]) == 0
    printed = capsys.readouterr()
    scores = pd.read_csv(io.StringIO(printed.out))
    assert "flagged more often than intended" in printed.err
    assert scores.flagged.tolist() == (scores.p_value <= 0.2).tolist()
    # Every class of a quick run is pooled, so the calibration images themselves get each rank once.
    own = scores.p_value[pd.read_csv(quick_run / "tables/parts.csv").part == "calibration"]
    assert sorted(own * (len(own) + 1)) == pytest.approx(range(2, len(own) + 2), abs=1.01)


@pytest.mark.parametrize("suite", ["suite.npz", "evasion_suite.npz"])
def test_every_failure_of_a_run_fails_again_on_its_own_model(quick_run, suite, capsys):
    assert main(["replay", str(quick_run / suite), "--model", str(quick_run / "model.keras")]) == 0
    assert "cases fail (100.0%)" in capsys.readouterr().out


def test_a_swapped_model_is_refused(run_copy, images, tmp_path, capsys):
    model = keras.saving.load_model(run_copy / "model.keras", compile=False)
    model.weights[-1].assign(model.weights[-1] + 0.01)
    model.save(run_copy / "model.keras")
    assert main(["score", str(run_copy), str(images), "--out", str(tmp_path / "scores.csv")]) == 2
    assert "is not the model that this run was made with" in capsys.readouterr().err
    assert not (tmp_path / "scores.csv").exists()


def test_images_of_another_shape_are_refused(quick_run, images, capsys):
    np.save(images, np.load(images)[:5, :20])
    assert main(["score", str(quick_run), str(images)]) == 2
    assert "(20, 28, 1), but the model was tested on (28, 28, 1)" in capsys.readouterr().err


def test_images_on_another_scale_are_refused(quick_run, images, capsys):
    np.save(images, np.load(images)[:5] / 255)
    assert main(["score", str(quick_run), str(images)]) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert "range from 0 to 1, but 0 to 255 is expected" in printed.err


def test_an_error_target_is_refused_for_a_run_without_an_error_model(run_copy, images, capsys):
    manifest = RunManifest(run_copy)
    del manifest.records["10_errors"]
    manifest.save()
    assert main(["score", str(run_copy), str(images), "--max-error", "0.05"]) == 2
    assert "because it has no error model. Run its stage 10_errors." in capsys.readouterr().err


def test_a_folder_without_a_run_names_the_command_that_makes_one(tmp_path, capsys):
    assert main(["score", str(tmp_path), "new.npy"]) == 2
    assert "neuroprofile run" in capsys.readouterr().err


def test_risk_novelty_and_accuracy_are_those_of_the_stored_detectors(quick_run, images, capsys):
    assert main(["score", str(quick_run), str(images)]) == 0
    printed, pictures = capsys.readouterr(), np.load(images)
    scores = pd.read_csv(io.StringIO(printed.out))
    net = Classifier(quick_run / "model.keras", input_scale=1 / 255, layers="auto")
    errors, monitor = ErrorModel.load(quick_run / "errors.npz", net), Monitor.load(quick_run / "monitor.npz")
    assert scores.risk.tolist() == pytest.approx(errors.risk(pictures), abs=1e-4)
    assert scores.novelty.tolist() == pytest.approx(monitor.parts(net.trace(pictures))[0], abs=1e-3)
    wrong = scores.prediction != np.load(quick_run / "data/test_labels.npy")
    assert roc_auc_score(wrong, scores.risk) > 0.75
    # The command counts duplicates once, and a few distinct images have such close scores that they pass for one.
    is_new, _ = _repeats(errors.held_out_, errors._score_all(pictures))
    assert is_new.mean() > 0.98
    value, low, high = errors.accuracy(pictures[is_new])
    assert f"Estimated accuracy: {value:.1%}" in printed.err and low < 1 - wrong.mean() < high
    with pytest.raises(ValueError, match="not the model that the error model"):
        ErrorModel.load(quick_run / "errors.npz", Classifier(net.model))
