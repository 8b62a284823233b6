"""Each framework's example in docs/your-own-model.md, through the command line, as an audit and as a study."""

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
        for title in ("Make a model and data", "TFLite"):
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
        ("Run the audit", "01-03"),
        ("ONNX", "01-03,07"),
        ("TFLite", "01-03"),
    ],
)
def test_an_audit_a_run_and_their_scores_are_the_models_own(guide, followed, title, stages):
    folder, names = followed
    shutil.rmtree(folder / "study", ignore_errors=True)
    environment = os.environ | ({} if title == "Run the audit" else {"PYTHONPATH": str(folder / "barred")})

    def command(line):
        words = [sys.executable, "-m", *shlex.split(line)]
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def own_logits(images):
        if title in ("Run the audit", "TFLite"):
            return names["model"](images / 255).numpy()
        inputs = names["torch"].tensor((images / 255 - 0.3) / 0.4).float().permute(0, 3, 1, 2)
        return names["module"](inputs).detach().numpy()

    (audit,) = guide(title, "sh")
    model_and_flags, _, out = audit.removeprefix("neuroprofile audit ").strip().partition(" --out ")
    command(audit)
    study = f"--model {model_and_flags} --train train.csv --out study --preset quick --stages {stages}"
    said = command(f"neuroprofile run {study}")
    logits = np.load(folder / "study/traces/test_logits.npy")
    assert logits == pytest.approx(own_logits(names["test_images"]), abs=1e-4)

    score = guide("Score new images", "sh")[0] + " --trust-model" * (title == "PyTorch")
    expected = softmax(own_logits(names["new_images"]), axis=1).max(axis=1)
    # These stages fit no error model, so the run takes no target for the error rate.
    for scorer, line in {out: score, "study": score.replace(" --max-error 0.05", "")}.items():
        command(line.replace("audits/first", scorer))
        assert pd.read_csv(folder / "scores.csv").confidence.to_numpy() == pytest.approx(expected, abs=1e-4)
    assert RunManifest(folder / "study").records["01_train"]["warnings"] == []
    if "07" in stages:
        assert "FGSM and PGD are left out" in said and "Fine-tuning is left out" in said
        assert "cases fail (100.0%)" in command("neuroprofile replay study/suite.npz --model mine.onnx")
