"""A user's model file and arrays through the command line, against what Keras itself gives for them."""

import io
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

from neuroprofile.cli import main
from neuroprofile.models.keras import keras

pytestmark = [pytest.mark.release, pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")]


@pytest.fixture(scope="module")
def own(neuroprofile, tmp_path_factory):
    folder, digits = tmp_path_factory.mktemp("own"), load_digits(n_class=4)
    images, labels = digits.images[..., None].astype(np.uint8), digits.target
    for name, part in (("train", slice(500)), ("test", slice(500, None))):
        np.save(folder / f"x_{name}.npy", images[part])
        np.save(folder / f"y_{name}.npy", labels[part])
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Flatten(), keras.layers.Dense(12, "relu"), keras.layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.fit(images[:500] / 16, labels[:500], epochs=2, verbose=0)
    model.save(folder / "mine.keras")
    flags = ["--preset", "quick", "--input-scale", "1/16", "--classes", str(folder / "classes.txt")]
    (folder / "classes.txt").write_text("zero\none, 1\n<b>two\n=three\n")
    for flag, name in (("--model", "mine.keras"), ("--train", "x_train.npy"), ("--test", "x_test.npy")):
        flags += [flag, str(folder / name)]
    neuroprofile("run", *flags, "--out", folder / "run", "--stages", "01-08,10")
    tested = images[500:].astype(np.float32) / 16
    hidden, outputs = layers[1](layers[0](tested)).numpy(), model(tested).numpy()
    return SimpleNamespace(folder=folder, flags=flags, labels=labels[500:], hidden=hidden, outputs=outputs)


def test_the_run_holds_the_models_own_activity_and_accuracy(own):
    assert np.load(own.folder / "run/traces/test_activations.npy") == pytest.approx(own.hidden, abs=1e-5)
    right = own.outputs.argmax(axis=1) == own.labels
    accuracy = pd.read_csv(own.folder / "run/tables/accuracy.csv").test_accuracy
    assert accuracy.tolist() == pytest.approx([right[own.labels == k].mean() for k in range(4)])
    assert pd.read_csv(own.folder / "run/tables/accuracy.csv").class_name[1] == "one, 1"
    page = (own.folder / "run/report.html").read_text(encoding="utf-8")
    assert f"{right.mean():.1%} of {len(right)} test images" in page and "<b>two" not in page


def test_score_and_replay_need_no_flags(own, capsys):
    assert main(["score", str(own.folder / "run"), str(own.folder / "x_test.npy")]) == 0
    scores = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert scores.confidence.to_numpy() == pytest.approx(own.outputs.max(axis=1), abs=1e-5)
    assert main(["replay", str(own.folder / "run/suite.npz"), "--model", str(own.folder / "mine.keras")]) == 0
    assert "cases fail (100.0%)" in capsys.readouterr().out


def test_damaged_traces_are_refused_and_then_mended(own, neuroprofile, tmp_path):
    run = shutil.copytree(own.folder / "run", tmp_path / "run")
    np.load(run / "traces/train_activations.npy", mmap_mode="r+")[250:] = 0
    (run / "notebooks/03_density.ipynb").unlink()
    said = neuroprofile("run", *own.flags, "--out", run, "--stages", "03", status=2).stderr
    assert "train_activations.npy is not the file that 02_extract wrote" in said
    neuroprofile("run", *own.flags, "--out", run, "--stages", "01-03")
    for name in ("traces/train_activations.npy", "tables/real_distances.csv"):
        assert (run / name).read_bytes() == (own.folder / "run" / name).read_bytes()
