"""Public models on public images, against their own frameworks. docs/contributing.md says what to fetch."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neuroprofile import Classifier, Preprocess

pytestmark = pytest.mark.release

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))
from _real import IMAGENET, RESNET_8, place, resnet_20  # noqa: E402

NORMALISED = "--input-scale 1/255 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
FLOWER_MODEL = """import timm, torch
def load():
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=5)
    model.fc.load_state_dict(torch.load("head.pt"))
    return model
"""


@pytest.fixture(autouse=True)
def needs_the_folder():
    if "NEUROPROFILE_REAL" not in os.environ:
        pytest.skip("NEUROPROFILE_REAL does not name a folder with the public models and images.")


def some_of(relative, folder):
    """Some of the pictures, linked into one folder and in its order."""
    folder.mkdir()
    paths = sorted(place(relative).glob("*/*"))
    for number, path in enumerate(paths := paths[:: len(paths) // 20]):
        (folder / f"{number:02}{path.suffix}").symlink_to(path)
    return [Image.open(path).convert("RGB") for path in paths]


@pytest.fixture
def function_for_resnet_20(tmp_path):
    code = f"import sys\nsys.path.append({str(BENCHMARKS)!r})\nfrom _real import resnet_20\n"
    (tmp_path / "resnet_20.py").write_text(code)
    return f"{tmp_path}/resnet_20.py:resnet_20"


def test_three_forms_of_resnet_20(tmp_path, function_for_resnet_20):
    import torch
    from torchvision import transforms

    steps = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize(IMAGENET["mean"], IMAGENET["std"])]
    )
    batch, module = (
        torch.stack([*map(steps, some_of("CIFAR-10-dataset/test", tmp_path / "some"))]),
        resnet_20(),
    )
    torch.onnx.export(module, (batch[:1],), tmp_path / "m.onnx")
    fed = []
    with (
        module.linear.register_forward_pre_hook(lambda _, given: fed.append(given[0].numpy())),
        torch.no_grad(),
    ):
        own = module(batch).numpy()
    for form in (module, function_for_resnet_20, tmp_path / "m.onnx"):
        net = Classifier(form, preprocess=Preprocess(**IMAGENET), trust=True, layers="auto")
        trace = net.trace(tmp_path / "some")
        assert trace.logits == pytest.approx(own, abs=1e-4)
        assert trace.activations == pytest.approx(fed[0], abs=1e-4)
        assert [values.shape[1] // 2 for values in trace.layers.values()] == [16, 16, 32, 32, 64, 64]


def test_resnet_8_in_keras(tmp_path):
    images = np.array(some_of("CIFAR-10-dataset/test", tmp_path / "some"), np.float32)
    net = Classifier(place(f"{RESNET_8}/pretrainedResnet.h5"))
    logits = net.trace(tmp_path / "some").logits
    net.model.layers[-1].activation = None
    assert logits == pytest.approx(net.model(images).numpy(), abs=1e-4)


@pytest.mark.parametrize("name", ["pretrainedResnet.tflite", "pretrainedResnet_quant.tflite"])
def test_resnet_8_in_tflite(tmp_path, name):
    from ai_edge_litert.interpreter import Interpreter

    images = np.array(some_of("CIFAR-10-dataset/test", tmp_path / "some"), np.float32)
    interpreter = Interpreter(str(place(f"{RESNET_8}/{name}")), experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    (given,), own = interpreter.get_input_details(), []
    softmax = next(op for op in interpreter._get_ops_details() if op["op_name"] == "SOFTMAX")
    (logits,) = [each for each in interpreter.get_tensor_details() if each["index"] == softmax["inputs"][0]]
    for image in images:
        interpreter.set_tensor(
            given["index"], (image[None] + given["quantization"][1]).astype(given["dtype"])
        )
        interpreter.invoke()
        scale, zero = logits["quantization"]
        own.append((interpreter.get_tensor(logits["index"])[0].astype(float) - zero) * (scale or 1))
    trace = Classifier(place(f"{RESNET_8}/{name}")).trace(tmp_path / "some")
    assert trace.logits == pytest.approx(np.array(own), abs=1e-4)


def test_resnet_18_from_the_hub_as_the_guide_has_it(guide, tmp_path, monkeypatch):
    import timm
    import torch

    pictures, names = some_of("flower_photos/dataset/val", tmp_path / "some"), {}
    monkeypatch.chdir(tmp_path)
    Path("photo.jpg").symlink_to("some/00.jpg")
    exec(*guide("Hugging Face", "python"), names)
    module = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    with torch.no_grad():
        own = module(torch.stack([*map(steps, pictures)])).numpy()
    assert names["net"].trace("some").logits == pytest.approx(own, abs=1e-4)
    assert names["net"].class_names[985] == "daisy"


def test_a_whole_run_on_resnet_20(neuroprofile, finished_stages, function_for_resnet_20, tmp_path):
    data = f"--train {place('CIFAR-10-dataset/train')} --test {place('CIFAR-10-dataset/test')}"
    neuroprofile(
        f"run --preset quick --model {function_for_resnet_20} --trust-model {NORMALISED} {data}", tmp_path
    )
    assert finished_stages(tmp_path / "runs/quick")["01_train"]["warnings"] == []
    assert pd.read_csv(tmp_path / "runs/quick/tables/accuracy.csv").test_accuracy.mean() > 0.9


def test_a_whole_run_on_a_flower_model(neuroprofile, finished_stages, tmp_path):
    import torch
    from sklearn.linear_model import LogisticRegression

    from neuroprofile import load_images

    backbone, flowers = Classifier("hf:timm/resnet18.a1_in1k"), place("flower_photos/dataset")
    train = load_images(flowers / "train", preprocess=backbone.preprocess, lazy=True)
    fitted = LogisticRegression(max_iter=1000).fit(
        backbone.trace(train.images[::6]).activations, train.labels[::6]
    )
    torch.save(
        {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}, tmp_path / "head.pt"
    )
    (tmp_path / "flowers.py").write_text(FLOWER_MODEL)
    command = (
        f"run --preset quick --model flowers.py:load --trust-model --train {flowers}/train --test {flowers}/val "
        "--resize 235 --crop 224 --interpolation bicubic --set train_size=200 test_size=100 noise_size=30 "
        "rotation_size=8 bounded_size=6 search_size=4 search_budget=8 attack_steps=2 contest_size=4 evasion_size=3 "
        "evasion_budget=8 sensitivity_size=4"
    )
    neuroprofile(f"{command} {NORMALISED}", tmp_path)
    assert finished_stages(tmp_path / "runs/quick")["01_train"]["warnings"] == []
    assert pd.read_csv(tmp_path / "runs/quick/tables/accuracy.csv").test_accuracy.mean() > 0.8


def test_the_audits_gate_passes_8_bits_and_fails_4_bits_and_a_constant_answer(tmp_path):
    from neuroprofile.cli import main
    from neuroprofile.models.keras import keras

    original = place(f"{RESNET_8}/pretrainedResnet.h5")
    flags = [
        "--test",
        place("CIFAR-10-dataset/test"),
        "--changes",
        "rotation",
        "--size",
        "10",
        "--set",
        "views=0",
    ]

    def audit(*arguments):
        return main(["audit", *map(str, [*arguments, *flags])])

    assert audit(original, "--out", tmp_path / "first") == 0
    model = keras.saving.load_model(original, compile=False)
    weights = model.get_weights()

    def rounded(bits):
        steps = [abs(each).max() / (2 ** (bits - 1) - 1) for each in weights]
        return [
            (w / step).round() * step if w.ndim > 1 else w for w, step in zip(weights, steps, strict=True)
        ]

    always_cat = [*weights[:-2], 0 * weights[-2], np.eye(10)[3]]
    for changed, status in ((rounded(8), 0), (rounded(4), 1), (always_cat, 1)):
        model.set_weights(changed)
        model.save(tmp_path / "next.keras")
        gate = ["--against", tmp_path / "first", "--require", "against.accuracy>=-0.02"]
        assert audit(tmp_path / "next.keras", *gate, "--out", tmp_path / "next") == status
