import io
import json
from contextlib import chdir, redirect_stderr
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from bs4 import BeautifulSoup
from onnx import helper, numpy_helper
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

from neuroprofile import Audit
from neuroprofile.cli import main

NAMES = ["<b>zero", "=1+1", "cat", "d", "e", "f", "g", "h", "i", "数字九"]
SMALL = {"input_scale": 1 / 255, "changes": ["rotation", "brightness"], "search_size": 30, "errors_size": 300}
FLAGS = [
    "--input-scale",
    "1/255",
    "--changes",
    "brightness,rotation",
    "--size",
    "30",
    "--set",
    "errors_size=300",
]


class Digits:
    """A network of two layers as an ONNX file, which opens in no time, and as plain NumPy."""

    def __init__(self, path, weights):
        self.path, self.weights = path, [np.float32(each) for each in weights]
        steps = [("Flatten", ["x"], "f"), ("Gemm", ["f", "w0", "w1"], "a"), ("Relu", ["a"], "r")]
        graph = helper.make_graph(
            [
                helper.make_node(kind, inputs, [name])
                for kind, inputs, name in [*steps, ("Gemm", ["r", "w2", "w3"], "y")]
            ],
            "digits",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 8, 8, 1])],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", len(weights[3])])],
            [numpy_helper.from_array(each, f"w{k}") for k, each in enumerate(self.weights)],
        )
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)

    def logits(self, images):
        first, bias, second, last = self.weights
        return np.maximum(np.reshape(images, (-1, 64)) / 255 @ first + bias, 0) @ second + last

    def sibling(self, name, weights):
        return Digits(self.path.with_name(f"{name}.onnx"), weights)

    def rounded(self, bits):
        steps = [abs(each).max() / (2 ** (bits - 1) - 1) for each in self.weights]
        return self.sibling(
            f"{bits}_bits", [(w / step).round() * step for w, step in zip(self.weights, steps, strict=True)]
        )


def run(out, **settings):
    """A small audit from Python, and what it printed."""
    with redirect_stderr(io.StringIO()) as said:
        Audit.run(out=out, **SMALL | settings)
    return said.getvalue()


@pytest.fixture(scope="session")
def audited(tmp_path_factory):
    """A model, its files, and their audit in the folder "first", by the command."""
    home, digits = tmp_path_factory.mktemp("audit"), load_digits()
    images, labels = (digits.images[..., None] * 255 / 16).round().astype(np.uint8), digits.target
    with pytest.warns(match="converged"):
        mlp = MLPClassifier([32], random_state=0, max_iter=150).fit(
            images[:900].reshape(-1, 64) / 255, labels[:900]
        )
    model = Digits(
        home / "digits.onnx", [mlp.coefs_[0], mlp.intercepts_[0], mlp.coefs_[1], mlp.intercepts_[1]]
    )
    files = {f"{NAMES[labels[row]]}/{row}.png": row for row in range(900, len(images))}
    for name, row in files.items():
        (home / "test" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[row, ..., 0]).save(home / "test" / name)
    np.savez(home / "train.npz", x=images[:900], y=np.array(NAMES)[labels[:900]])
    np.save(home / "noise.npy", np.random.default_rng(0).integers(256, size=(100, 8, 8, 1), dtype=np.uint8))
    more = [
        "--train",
        "train.npz",
        "--unfamiliar",
        "noise.npy",
        "--require",
        "accuracy>=0.8",
        "--junit",
        "first.xml",
    ]
    with chdir(home), redirect_stderr(io.StringIO()) as said:
        assert main(["audit", "digits.onnx", "--test", "test", "--out", "first", *FLAGS, *more]) == 0, (
            said.getvalue()
        )
    return SimpleNamespace(
        **{"home": home, "folder": home / "first", "model": model, "said": said.getvalue(), "files": files},
        **{"images": images, "labels": labels, "names": NAMES, "flags": FLAGS, "run": run},
    )


@pytest.fixture
def command(audited, tmp_path, monkeypatch, capsys):
    """A small audit by the command, of `test` (a path, or images and labels). Its status, figures and messages."""
    monkeypatch.chdir(tmp_path)

    def audit(test, *flags, model=audited.model.path, out="out"):
        if isinstance(test, tuple):
            np.savez("test.npz", x=test[0], y=test[1])
        small = [
            "--input-scale",
            "1/255",
            "--changes",
            "noise",
            "--size",
            "2",
            "--set",
            "views=0",
            "copies=300",
        ]
        place = "test.npz" if isinstance(test, tuple) else test
        status = main(["audit", *map(str, [model, "--test", place, "--out", out, *small, *flags])])
        said, page = capsys.readouterr().err, tmp_path / out / "report.html"
        if status > 1:
            return SimpleNamespace(status=status, said=said)
        verdict = " ".join(BeautifulSoup(page.read_text(), "html.parser").select_one("#verdict").text.split())
        figures = json.loads(page.with_name("audit.json").read_text())
        return SimpleNamespace(status=status, said=said, figures=figures, verdict=verdict)

    return audit


@pytest.fixture(scope="session")
def held(audited):
    """Test images, their labels, and whether the model gets each right."""
    images, labels = audited.images[1400:], audited.labels[1400:]
    return images, labels, audited.model.logits(images).argmax(axis=1) == labels


@pytest.fixture
def folders(tmp_path):
    """Save images as pictures, in a folder for each name."""

    def save(images, names, place="pictures"):
        for row, (image, name) in enumerate(zip(images, names, strict=True)):
            (tmp_path / place / str(name)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(tmp_path / place / f"{name}/{row}.png")
        return place

    return save
