"""Only a model that fails on the size of its images is told to change `image_shape`."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from neuroprofile import Classifier
from neuroprofile.models.keras import keras, tf

IMAGES = np.random.default_rng(0).random((3, 6, 6, 3), np.float32)
pytestmark = pytest.mark.filterwarnings("ignore")


def refusal_of(model):
    with pytest.raises(ValueError) as refusal:
        Classifier(model).trace(IMAGES)
    return str(refusal.value)


class Step(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


def out_of_memory(x):
    raise RuntimeError("CUDA out of memory. Try setting max_split_size_mb.")


FAULTS = {
    "missing 1 required positional argument": lambda x, size: x,
    "has no attribute 'shape'": lambda x: (x,).shape,
    "same dtype": lambda x: x.flatten(1) @ torch.ones(64, 2, dtype=torch.float64),
    "out of memory": out_of_memory,
}


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize("kind", [nn.Sequential, ChannelsLast])
def test_a_fault_in_a_pytorch_model(kind, cause):
    message = refusal_of(kind(nn.Conv2d(3, 4, 3), Step(FAULTS[cause])))
    assert cause in message
    assert "image_shape" not in message


def test_a_fault_in_a_pytorch_model_that_takes_flat_rows():
    message = refusal_of(nn.Sequential(nn.Linear(108, 4), Step(out_of_memory)))
    assert "out of memory" in message
    assert "image_shape" not in message


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(64, 2)],
        [nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2)],
        [nn.Conv2d(3, 4, 9), nn.Flatten(), nn.Linear(4, 2)],
        [nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(36, 2)],
        [Step(lambda x: x.view(-1, 784)), nn.Linear(784, 2)],
    ],
)
def test_a_pytorch_model_for_another_size(layers):
    assert "image_shape" in refusal_of(nn.Sequential(*layers))


class Subclassed(keras.Model):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.head = keras.layers.Dense(2)

    def call(self, x):
        return self.head(self.step(keras.ops.mean(x, axis=(1, 2))))


def unlicensed(x):
    raise RuntimeError("The licence has expired.")


def asserting(x):
    return tf.debugging.check_numerics(x / 0, "An overflow")


@pytest.mark.parametrize(("step", "cause"), [(unlicensed, "licence has expired"), (asserting, "An overflow")])
@pytest.mark.parametrize("is_built", [False, True])
def test_a_fault_in_a_keras_model(step, cause, is_built):
    model = Subclassed(lambda x: x)
    if is_built:
        model(IMAGES)
    model.step = step
    message = refusal_of(model)
    assert cause in message
    assert "image_shape" not in message


def test_a_keras_model_for_another_size():
    model = Subclassed(lambda x: x)
    model(IMAGES[..., :1])
    assert "image_shape" in refusal_of(model)


def onnx_file(path, sides, body):
    header = '<ir_version: 9, opset_import: ["": 17]>'
    onnx.save(
        onnx.parser.parse_model(f"{header} g (float[n,{sides},3] x) => (float[n,2] y) {{ {body} }}"), path
    )
    return path


@pytest.mark.parametrize("sides", ["6,6", "h,w"])
def test_a_fault_in_an_onnx_model(tmp_path, sides):
    body = "k = Constant<value = int64[2] {0, 500}>() f = Flatten(x) y = Gather<axis = 1>(f, k)"
    message = refusal_of(onnx_file(tmp_path / "m.onnx", sides, body))
    assert "out of data bounds" in message
    assert "image_shape" not in message


@pytest.mark.parametrize("sides", ["7,7", "h,w"])
def test_an_onnx_model_for_another_size(tmp_path, sides):
    body = "s = Constant<value = int64[2] {147, 2}>() w = ConstantOfShape(s) f = Flatten(x) y = MatMul(f, w)"
    assert "image_shape" in refusal_of(onnx_file(tmp_path / "m.onnx", sides, body))
