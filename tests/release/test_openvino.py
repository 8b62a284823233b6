"""OpenVINO compiles exported files, and gives onnxruntime's values. Some graphs compile and then give nothing."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from sklearn.datasets import load_digits

from neuroprofile import Audit

pytestmark = [pytest.mark.release, pytest.mark.filterwarnings("ignore")]

# `make release-check` installs it there, without the package that sends its telemetry.
OPENVINO = Path(__file__).parents[2] / ".venv/openvino"
SMALL = {"input_scale": 1 / 255, "changes": ["noise"], "search_size": 2, "copies": 200, "errors_size": 200}
TOLERANCES = {"prediction": 0, "probabilities": 1e-4, "risk": 2e-3, "unfamiliarity": 2e-2}
DIGITS = load_digits()
IMAGES = (DIGITS.images[..., None] * 255 / 16).round().astype(np.uint8)


@pytest.fixture(scope="module")
def compiled():
    """From a file to its model on OpenVINO, in float32: some processors default to half precision."""
    sys.path.append(str(OPENVINO))
    import openvino

    return lambda path: openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def pytorch_model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    blocks = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(256, 10))
    batch = torch.tensor(IMAGES[:900] / 255, dtype=torch.float32).permute(0, 3, 1, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(25):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), torch.tensor(DIGITS.target[:900])).backward()
        optimizer.step()
    return model.eval()


def keras_model():
    from neuroprofile.models.keras import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [layers.Conv2D(6, 3, activation="relu"), layers.Flatten(), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((8, 8, 1)), *stack])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(IMAGES[:900] / 255, DIGITS.target[:900], epochs=3, verbose=0)
    return model


def onnx_model(path, batch):
    from sklearn.neural_network import MLPClassifier

    mlp = MLPClassifier([32], random_state=0, max_iter=100)
    mlp.fit(IMAGES[:900].reshape(-1, 64) / 255, DIGITS.target[:900])
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17]>
        g (float[{batch},8,8,1] x) => (float[{batch},10] y) {{
            f = Flatten(x) a = Gemm(f, w0, b0) r = Relu(a) y = Gemm(r, w1, b1)
        }}""")
    for name, values in zip(["w0", "w1", "b0", "b1"], [*mlp.coefs_, *mlp.intercepts_], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, path)
    return path


SOURCES = {
    "ONNX, free batch": lambda path: onnx_model(path, "n"),
    "ONNX, batch of 1": lambda path: onnx_model(path, 1),
    "ONNX, batch of 4": lambda path: onnx_model(path, 4),
    "PyTorch": lambda path: pytorch_model(),
    "Keras": lambda path: keras_model(),
}


@pytest.mark.parametrize(("source", "views"), [("ONNX, free batch", 0), *((each, 2) for each in SOURCES)])
def test_openvino_gives_the_values_of_onnxruntime(compiled, tmp_path, source, views):
    images = IMAGES[1200:]
    labels = DIGITS.target[1200:]
    tested = labels < 9  # so that one class has a NaN risk
    model = SOURCES[source](tmp_path / "source.onnx")
    audit = Audit.run(model, (images[tested], labels[tested]), views=views, **SMALL)
    path = audit.export(tmp_path / "guarded.onnx", max_error=0.1)
    threshold = np.float32(audit.threshold(max_error=0.1))

    session = onnxruntime.InferenceSession(path)
    openvino_model = compiled(path)
    for size in (1, 0, 7, 200):
        found = openvino_model({"images": images[:size]})
        expected = session.run([*TOLERANCES], {"images": images[:size]})
        for (name, tolerance), values in zip(TOLERANCES.items(), expected, strict=True):
            assert found[name].shape == values.shape, name
            np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance, err_msg=name)
        assert np.array_equal(found["accepted"], found["risk"] <= threshold)
    assert np.isnan(found["risk"]).any()
    assert found["accepted"].any()
