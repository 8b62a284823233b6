import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from onnxruntime.quantization import QuantFormat, quantize_dynamic, quantize_static

from neuroprofile import Audit, Preprocess
from neuroprofile.cli import main
from neuroprofile.models.keras import keras, tf

SMALL = {"changes": ["noise", "rotation"], "search_size": 2, "copies": 200, "errors_size": 200}
COLOUR = Preprocess(scale=1 / 255, mean=(0.2, 0.3, 0.4), std=(0.5, 0.4, 0.3), bgr=True)
PRIVATE = "/home/someone/private.py"
OUR_METADATA = {"classes", "threshold", "max_error", "resize", "crop", "interpolation", "model", "audit"}
OUR_METADATA |= {"max_missed", "format", "format_version"}
pytestmark = pytest.mark.filterwarnings("ignore")


def outputs_of(path, images, **more):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images, **more}), strict=True))


def assert_portable(path):
    """What OpenVINO needs of the graph. The release checks compare its values."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    ranks = {x.name: len(x.type.tensor_type.shape.dim) for x in model.graph.value_info}
    ranks |= {x.name: len(x.dims) for x in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "MatMul":
            assert [ranks.get(name) for name in node.input] != [2, 3]
        if node.op_type == "Scan":
            body = helper.get_node_attr_value(node, "body")
            assert all(len(x.type.tensor_type.shape.dim) >= 2 for x in (*body.input, *body.output))


def assert_only_our_metadata(path):
    model = onnx.load(path, load_external_data=False)
    assert {each.key for each in model.metadata_props} == OUR_METADATA
    model.ClearField("metadata_props")
    as_text = str(model)
    for private in ("doc_string", "metadata_props", "stack_trace", Path(__file__).name, PRIVATE):
        assert private not in as_text


def assert_as_scored(audit, path, images):
    onnx.checker.check_model(path, full_check=True)
    assert [each.domain for each in onnx.load(path).opset_import] == [""]
    assert_portable(path)
    assert_only_our_metadata(path)
    for name, values in outputs_of(path, images[:0]).items():
        assert values.shape == outputs_of(path, images[:1])[name][:0].shape
    for some in (images[:1], images[1:38]):
        outputs, scores = outputs_of(path, some), audit.score(some)
        assert outputs["prediction"].tolist() == scores.prediction.tolist()
        assert outputs["risk"] == pytest.approx(scores.risk.to_numpy(), abs=2e-3, nan_ok=True)
        assert outputs["probabilities"].max(axis=1) == pytest.approx(scores.confidence.to_numpy(), abs=1e-4)


@pytest.fixture(scope="module")
def exported(audited, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "guarded.onnx"
    assert main(["export", str(audited.folder), "--out", str(path), "--max-error", "0.05"]) == 0
    return Audit.load(audited.folder), path


def test_the_file_answers_as_the_audit_does_and_says_how_to_use_it(audited, exported, held):
    audit, path = exported
    assert_as_scored(audit, path, held[0])
    facts = {each.key: json.loads(each.value) for each in onnx.load(path).metadata_props}
    assert (facts["classes"], facts["resize"], facts["format_version"]) == (sorted(audited.names), [8, 8], 1)
    assert facts["threshold"] == audit.threshold(max_error=0.05) and [*path.parent.iterdir()] == [path]
    for more, limit in (({}, facts["threshold"]), ({"threshold": np.array(0.01, np.float32)}, 0.01)):
        outputs = outputs_of(path, held[0], **more)
        assert (
            np.array_equal(outputs["accepted"], outputs["risk"] <= limit)
            and 0 < outputs["accepted"].mean() < 1
        )


def test_a_watch_on_its_logs_is_one_on_the_images(exported, held):
    audit, path = exported
    live, logs = audit.watch(max_error=0.05), audit.watch(max_error=0.05)
    for images in np.array_split(np.concatenate([held[0][:200], np.rot90(held[0][200:], axes=(1, 2))]), 16):
        assert live.score(images).accepted.equals(logs.add(outputs_of(path, images)).accepted)
    assert live.history.alarm.equals(logs.history.alarm) and live.status().alarm
    assert live.history.iloc[:, 2:].to_numpy() == pytest.approx(logs.history.iloc[:, 2:].to_numpy(), abs=2e-3)


def test_a_file_that_answers_otherwise_is_not_written(exported, tmp_path, monkeypatch):
    (tmp_path / "old.onnx").write_text("old")
    monkeypatch.setattr(
        "neuroprofile.serving.export.graph.GraphBuilder.Asinh", lambda self, x: self.Neg(x), raising=False
    )
    with pytest.raises(ValueError, match=r"risk differs from the audit's for \d+ of \d+ images"):
        exported[0].export(tmp_path / "old.onnx", max_error=0.05)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_it_is_not_written_over_the_model(audited, exported):
    for path in (audited.model.path, audited.folder / "model.onnx", audited.home / "train.npz"):
        with pytest.raises(ValueError, match="Choose another file"):
            exported[0].export(path)


def test_large_weights_get_a_file_of_their_own(exported, held, tmp_path, monkeypatch):
    monkeypatch.setattr("neuroprofile.serving.export.file._MOST_BYTES_INSIDE", 1000)
    monkeypatch.chdir(tmp_path)
    for max_error in (0.1, 0.05):  # the second finds the first one's weights in the working folder
        path = exported[0].export("g.onnx", max_error=max_error)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["g.onnx", "g.onnx.data"]
    assert path.stat().st_mode == Path("g.onnx.data").stat().st_mode
    assert_as_scored(exported[0], path, held[0])


def test_a_pipe_receives_the_file_and_stays_a_pipe(exported, tmp_path, monkeypatch):
    audit, path = exported
    pipe = tmp_path / "pipe.onnx"
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        with pipe.open("r+b", buffering=0):  # so that neither end waits for ever, if the export fails
            stream = pipe.open("rb")
            received = pool.submit(stream.read)
            audit.export(pipe, max_error=0.05)
        assert received.result() == path.read_bytes()
    stream.close()
    monkeypatch.setattr("neuroprofile.serving.export.file._MOST_BYTES_INSIDE", 1000)
    with pytest.raises(ValueError, match="must be regular files"):
        audit.export(pipe, max_error=0.05)
    assert pipe.is_fifo()
    assert [*tmp_path.iterdir()] == [pipe]


KILLED_EXPORT = """import os, pathlib, sys, onnx
from neuroprofile.serving.export import file as onnx_file
onnx_file._MOST_BYTES_INSIDE = 1000
onnx_file.write_checked(onnx.load(sys.argv[1]), pathlib.Path(sys.argv[2]), lambda file: os._exit(9))"""


def test_the_next_export_removes_what_a_killed_one_left(exported, tmp_path):
    audit, source = exported
    path = tmp_path / "g.onnx"
    assert subprocess.run([sys.executable, "-c", KILLED_EXPORT, source, path]).returncode == 9
    assert [*tmp_path.iterdir()] and not path.exists()
    audit.export(path, max_error=0.05)
    assert [*tmp_path.iterdir()] == [path]


def test_a_server_can_compare_the_risk_itself(exported):
    """The example of docs/serving.md."""
    guide = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
    section = guide.partition("### Comparing the risk in the server")[2]
    example = section.partition("```python\n")[2].partition("```")[0]
    session = onnxruntime.InferenceSession(exported[1])
    threshold = np.float32(exported[0].threshold(max_error=0.05))
    risk = np.float32([0, threshold, np.nextafter(threshold, np.float32(2)), np.nan])
    names = {"np": np, "session": session, "outputs": {"risk": risk}}
    exec(example, names)
    assert names["accepted"].tolist() == [True, True, False, False]


ANNOTATED = """<ir_version: 10, opset_import: ["": 17, "own": 1]>
g (float[n,8,8,1] x) => (float[n,10] y) {
    f = Flatten(x)
    a = Gemm(f, w0, w1)
    r = own.Rectified(a)
    yes = Constant<value = bool {1}>()
    bias = If(yes) <
        then_branch = one () => (float[10] b) { b = Identity(w3) },
        else_branch = other () => (float[10] c) { c = Neg(w3) }
    >
    y = Gemm(r, w2, bias)
}
<domain: "own", opset_import: ["": 17]>
Rectified (before) => (after) { after = Relu(before) }"""


def test_no_metadata_of_a_users_onnx_file_is_exported(audited, held, tmp_path):
    model = onnx.parser.parse_model(ANNOTATED)
    model.graph.initializer.extend(onnx.load(audited.model.path).graph.initializer)
    constant, branching = model.graph.node[3:5]
    parts = [model, *model.functions, *model.functions[0].node, constant.attribute[0].t]
    for graph in (model.graph, *(each.g for each in branching.attribute)):
        graph.name = PRIVATE
        parts += [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.doc_string = PRIVATE
        part.metadata_props.add(key="origin", value=PRIVATE)
    constant.attribute[0].doc_string = PRIVATE
    for field in ("producer_name", "producer_version", "domain"):
        setattr(model, field, PRIVATE)
    onnx.save(model, tmp_path / "m.onnx")
    audit = Audit.run(tmp_path / "m.onnx", held[:2], input_scale=1 / 255, **SMALL)
    path = audit.export(tmp_path / "g.onnx")
    assert PRIVATE.encode() not in path.read_bytes()
    assert_as_scored(audit, path, held[0])


@pytest.mark.parametrize("form", ["batch of 1", "batch of 4", "opset 9", "softmax", "int8", "dynamic int8"])
def test_onnx_models_as_they_come(audited, held, tmp_path, form):
    model, path = onnx.load(audited.model.path), tmp_path / "m.onnx"
    if form.startswith("batch"):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = int(form[-1])
    if form == "softmax":
        model.graph.node.append(helper.make_node("Softmax", ["y"], ["p"]))
        model.graph.output[0].name = "p"
    model.opset_import[0].version = 9 if form == "opset 9" else 17
    onnx.save(model, path)
    if form == "int8":
        batches = iter([{"x": np.float32(held[0] / 255)}])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        quantize_static(audited.model.path, path, reader, QuantFormat.QDQ)
    if form == "dynamic int8":
        quantize_dynamic(audited.model.path, path)
    some = held[1] < 9  # so that one class gets no risk
    audit = Audit.run(path, (held[0][some], held[1][some]), input_scale=1 / 255, **SMALL)
    assert_as_scored(
        audit, audit.export(tmp_path / "g.onnx"), held[0][np.argsort(-held[1], kind="stable")[20:]]
    )


def in_colour(images):
    return np.concatenate([images, 255 - images, images // 2], axis=3)


def test_a_pytorch_model_that_works_in_place(audited, held, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "neuroprofile.detectors.error_model.encoding.MAX_EMBEDDING_WIDTH", 20
    )  # so that a layer is projected
    torch.manual_seed(0)
    nn, images = torch.nn, torch.tensor(COLOUR.normalised(np.float32(in_colour(audited.images[:900]))))
    blocks = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 16, 3), nn.ReLU(True)
    flatten = nn.Flatten()
    flatten.forward = lambda x: x.reshape(len(x), -1)  # which fixes the size of the exported batch
    model = nn.Sequential(*blocks, flatten, nn.Dropout(0.1), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(25):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(images.permute(0, 3, 1, 2)), torch.tensor(audited.labels[:900])
        ).backward()
        optimizer.step()
    audit = Audit.run(
        model, (in_colour(held[0]), held[1]), preprocess=COLOUR, views=2, border="reflect", **SMALL
    )
    assert_as_scored(audit, audit.export(tmp_path / "g.onnx"), in_colour(audited.images[1000:1040]))
    # Where the quick pooling is too coarse, the check fails, and the exact one is taken.
    monkeypatch.setattr(
        "neuroprofile.serving.export.graph.GraphBuilder.GlobalAveragePool",
        lambda g, x: g.node("GlobalMaxPool", x),
        raising=False,
    )
    assert_as_scored(audit, audit.export(tmp_path / "g.onnx"), in_colour(audited.images[1000:1040]))
    assert model.training and not model[0]._forward_hooks


def test_a_keras_model_with_one_sigmoid_and_its_tflite_copy(audited, held, tmp_path):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Conv2D(6, 3, activation="gelu"),
        keras.layers.Flatten(),
        keras.layers.Dense(1, "sigmoid"),
    ]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
    model.fit(audited.images[:900] / 255, audited.labels[:900] % 2, epochs=3, verbose=0)
    audit = Audit.run(model, test := (np.float32(held[0] / 255), held[1] % 2), **SMALL)
    assert_as_scored(audit, audit.export(tmp_path / "g.onnx"), test[0])
    Path(lite := tmp_path / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    with pytest.raises(ValueError, match="Audit the model that it was made from"):
        Audit.run(lite, test, **SMALL).export(tmp_path / "lite.onnx")
