import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

from neuroprofile import Classifier
from neuroprofile.models.classifier import loss_gradient

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
ANY_BATCH = {"input_names": ["image"], "dynamic_axes": {"image": {0: "n"}}}


@pytest.fixture
def export(tmp_path):
    def exported(module, shape=(2, 3, 6, 6), **options):
        torch.onnx.export(module.eval(), (torch.ones(shape),), tmp_path / "m.onnx", dynamo=False, **options)
        return tmp_path / "m.onnx"

    return exported


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 3, 1, 2)


class MatMulAndAdd(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


@pytest.mark.parametrize(
    "form",
    ["any batch", "batch of 2", "softmax", "features too", "channels last", "matmul", "beside", "squeezed"],
)
def test_an_export_gives_the_trace_of_its_source(export, residual, images, expected, form):
    finishes = {"softmax": lambda z, _: z.softmax(1), "features too": lambda z, features: (features, z)}
    module = residual(finishes[form]) if form in finishes else residual()
    if form == "matmul":
        module.head.__class__ = MatMulAndAdd
    if form == "squeezed":
        path = export(residual(lambda z, _: z.squeeze()), (1, 3, 6, 6))
    elif form == "channels last":
        path = export(nn.Sequential(ChannelsLast(), module), (1, 6, 6, 3))
    else:
        path = export(module, **({} if form == "batch of 2" else ANY_BATCH))
    if form == "beside":
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    net = Classifier(path, layers="auto")
    trace = net.trace(images)
    assert trace.activations == pytest.approx(expected[0], abs=1e-5)
    assert trace.logits == pytest.approx(expected[1], abs=1e-5)
    assert len(trace.layers) == 3 and [*trace.layers.values()][1] == pytest.approx(expected[2], abs=1e-5)
    assert loss_gradient(net, images.shape[1:]) is None
    net.backend.save(copy := path.with_name("copy.onnx"))
    path.with_name("weights.bin").unlink(missing_ok=True)
    assert Classifier(copy).identity() == net.identity()


class Halving(nn.Module):
    """On its way, the shortcut has the convolution's shape with the channels last."""

    def __init__(self):
        super().__init__()
        self.convolution, self.relu = nn.Conv2d(3, 6, 1, stride=2), nn.ReLU()

    def forward(self, x):
        return self.relu(self.convolution(x) + nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, 3)))


class Turning(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


@pytest.mark.parametrize(
    "parts", [lambda: [Halving()], lambda: [nn.Conv2d(3, 4, 3), Turning(), nn.Linear(4, 4)]]
)
def test_shapes_that_look_alike_do_not_move_the_channel_axis(export, images, parts):
    body = nn.Sequential(*parts(), nn.Tanh())
    values = body(torch.tensor(images).permute(0, 3, 1, 2)).detach().numpy()
    means = values.mean(axis=(2, 3) if isinstance(body[0], Halving) else (1, 2))
    module = nn.Sequential(body, nn.Flatten(), nn.Linear(values[0].size, 2))
    for form in (module, export(module)):
        *_, last = Classifier(form, layers="auto").trace(images).layers.values()
        assert last[:, : last.shape[1] // 2] == pytest.approx(means, abs=1e-5)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "integer ends"])
def test_a_quantised_model_gives_its_own_outputs_and_about_the_same_profile(
    export, residual, images, expected, form
):
    path, batch = export(residual(), **ANY_BATCH), images.transpose(0, 3, 1, 2).copy()
    feed = iter([{"image": batch}])
    reader = type("Reader", (), {"get_next": lambda self: next(feed, None)})()
    if form == "dynamic":
        quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    else:
        style = quantization.QuantFormat["QOperator" if form == "QOperator" else "QDQ"]
        # Signed weights overflow on processors without VNNI.
        types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
        quantization.quantize_static(path, path, reader, quant_format=style, **types)
    session = onnxruntime.InferenceSession(path)
    own = np.concatenate([session.run(None, {"image": one[None]})[0] for one in batch])
    if form == "integer ends":
        nodes = onnx.load(path).graph.node
        first = next(node for node in nodes if node.input[0] == "image")
        onnx.utils.extract_model(
            path, path := path.with_name("ends.onnx"), [first.output[0]], [nodes[-1].input[0]]
        )
    trace = Classifier(path, layers="auto").trace(images)
    assert trace.logits == pytest.approx(own, abs=0.01)
    assert trace.activations == pytest.approx(expected[0], abs=0.03)
    assert [*trace.layers.values()][-2] == pytest.approx(expected[2], abs=0.03)


def test_a_damaged_file_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_bytes(b"<html>")
    with pytest.raises(ValueError, match=r"m\.onnx cannot be run as an ONNX model"):
        Classifier(tmp_path / "m.onnx")
    monkeypatch.delitem(sys.modules, "neuroprofile.models.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ValueError, match=r'needs onnxruntime.*pip install "neuroprofile\[onnx\]"'):
        Classifier(tmp_path / "m.onnx")
