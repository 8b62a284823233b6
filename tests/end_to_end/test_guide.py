"""Each framework's example in docs/your-own-model.md, through the command line."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from neuroprofile.study.manifest import RunManifest

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(scope="module")
def followed(guide, tmp_path_factory):
    """A folder in which the guide's Python has been run, and the names that it left."""
    folder, names = tmp_path_factory.mktemp("guide"), {}
    network, training = guide("PyTorch", "python")
    (folder / "network.py").write_text(network)
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for title in ("Data to follow along with", "Keras", "TFLite", "From Python"):
            exec(*guide(title, "python"), names)
        for block in (training, *guide("ONNX", "python")):
            exec(block, names)
    # A command that reaches for TensorFlow with this on its path fails.
    (folder / "barred").mkdir()
    (folder / "barred/tensorflow.py").write_text("raise SystemExit('TensorFlow was loaded')")
    return folder, names


@pytest.mark.release
@pytest.mark.parametrize(
    ("title", "stages"),
    [
        ("PyTorch", "01-03"),
        ("Keras", "01-03"),
        ("ONNX", "01-03,07"),
        ("TFLite", "01-03"),
    ],
)
def test_a_run_and_its_scores_are_the_models_own(guide, followed, title, stages):
    folder, names = followed
    shutil.rmtree(folder / "study", ignore_errors=True)
    environment = os.environ | ({} if title == "Keras" else {"PYTHONPATH": str(folder / "barred")})

    def command(line):
        words = [sys.executable, "-m", *shlex.split(line)]
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    said = command(f"{guide(title, 'sh')[0]} --preset quick --stages {stages}")
    command(guide("Score new images", "sh")[0] + " --trust-model" * (title == "PyTorch"))
    if title in ("Keras", "TFLite"):
        own = names["model"](names["pixels"][1200:] / 255).numpy()
    else:
        own = names["module"](names["inputs"][1200:]).detach().numpy()
    assert np.load(folder / "study/traces/test_logits.npy") == pytest.approx(own, abs=1e-4)
    confidence = pd.read_csv(folder / "scores.csv").confidence.to_numpy()
    assert confidence == pytest.approx(softmax(own, axis=1).max(axis=1), abs=1e-4)
    assert RunManifest(folder / "study").records["01_train"]["warnings"] == []
    if "07" in stages:
        assert "FGSM and PGD are left out" in said and "Fine-tuning is left out" in said
        assert "cases fail (100.0%)" in command("neuroprofile replay study/suite.npz --model mine.onnx")
