"""We give the model's own answers, from the output that classifies, whatever else its file holds."""

import json

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from scipy.special import softmax
from torch import nn

from neuroprofile import Classifier
from neuroprofile.models.keras import keras, tf
from neuroprofile.trace import same_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
IMAGES = np.random.default_rng(0).random((40, 10, 10, 3), np.float32)
BATCH = torch.tensor(IMAGES).permute(0, 3, 1, 2).contiguous()
ROWS, WEIGHTS = IMAGES[:, :2, :2, :1], np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)


class Forked(nn.Module):
    """`give` gets the logits, those of an early side head, and those of a second head beside the first."""

    def __init__(self, give=lambda logits, early, twin: logits):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.give = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 6, 3), give
        self.early, self.head, self.twin = nn.Linear(4, 5), nn.Linear(6, 5), nn.Linear(6, 5)

    def forward(self, x):
        features = self.second(x := self.first(x).relu()).relu().amax((2, 3))
        return self.give(9 * self.head(features), self.early(x.mean((2, 3))), self.twin(features))


OWN = softmax(Forked()(BATCH).detach().numpy(), axis=1)


def exported(module, path):
    torch.onnx.export(module.eval(), (BATCH[:1],), path, dynamo=False, input_names=["x"])
    return path


def graph(path, nodes, *stored, **options):
    """An ONNX file that flattens `ROWS` to f, and ends in y. It has the weights w."""
    image = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 2, 2, 1])
    weights = [numpy_helper.from_array(WEIGHTS, "w"), *stored]
    body = helper.make_graph(
        [*nodes, node("Flatten x", "f")], "g", [image], [onnx.ValueInfoProto(name="y")], weights, **options
    )
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(body, opset_imports=versions, ir_version=9), path)
    return path


def node(words, output, **options):
    return helper.make_node(words.split()[0], words.split()[1:], [output], **options)


def branching(factor):
    """Nodes out of order. The branch that no image takes has the factor."""

    def branch(name, value):
        nodes = [node("Constant", f"{name}c", value_float=value), node(f"Mul r {name}c", name)]
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, 1, None)])

    test = node("Constant", "never", value=numpy_helper.from_array(np.array(False)))
    choice = node("If never", "h", then_branch=branch("a", factor), else_branch=branch("b", 1.0))
    return [node("MatMul h w", "y"), test, choice, node("Relu g", "r"), node("MatMul f eye", "g")]


EYE = numpy_helper.from_array(np.eye(4, dtype=np.float32), "eye")


@pytest.mark.parametrize("as_onnx", [False, True])
@pytest.mark.parametrize(
    "give",
    [
        lambda logits, early, twin: (logits, early),
        lambda logits, early, twin: (*logits.softmax(1).topk(3), logits.softmax(1)),
        lambda logits, early, twin: (logits.softmax(1), logits.log_softmax(1)),
    ],
)
def test_side_heads_and_rankings_are_not_the_classes(give, as_onnx, tmp_path):
    model = exported(Forked(give), tmp_path / "m.onnx") if as_onnx else Forked(give)
    assert Classifier(model).trace(IMAGES).probabilities == pytest.approx(OWN, abs=1e-5)


def test_two_heads_alike_go_by_their_names_or_are_refused():
    named = Forked(lambda logits, early, twin: {"aux_logits": twin, "out": logits})
    assert Classifier(named).trace(IMAGES).probabilities == pytest.approx(OWN, abs=1e-5)
    for give in (lambda logits, early, twin: (twin, logits), lambda logits, early, twin: (early, logits)):
        with pytest.raises(ValueError, match="which classifies"):
            Classifier(Forked(give)).trace(IMAGES)
    with pytest.raises(ValueError, match="ranked"):
        Classifier(Forked(lambda logits, *_: logits.topk(3))).trace(IMAGES)


def test_an_int8_graph_gives_the_runtimes_own_logits(tmp_path):
    class Calibration(quantization.CalibrationDataReader):
        rows = iter(BATCH.numpy()[:, None])

        def get_next(self):
            return None if (row := next(self.rows, None)) is None else {"x": row}

    quantization.quantize_static(
        exported(Forked(), tmp_path / "m.onnx"), path := tmp_path / "q.onnx", Calibration()
    )
    session = onnxruntime.InferenceSession(path)
    own = np.concatenate([session.run(None, {"x": row})[0] for row in BATCH.numpy()[:, None]])
    assert Classifier(path, layers="auto").trace(IMAGES).logits == pytest.approx(own, rel=1e-4)


def test_a_model_that_answers_otherwise_when_tapped_is_run_untouched():
    module = Forked()
    module.give = lambda logits, *_: logits + len(module.head._forward_pre_hooks) * torch.arange(5)
    assert Classifier(module).trace(IMAGES).probabilities == pytest.approx(OWN, abs=1e-5)


def test_a_statically_quantised_module_is_read_at_its_head():
    stubs = torch.ao.quantization
    layers = nn.Conv2d(3, 7, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(7, 4)
    module = nn.Sequential(stubs.QuantStub(), *layers, stubs.DeQuantStub()).eval()
    module.qconfig = stubs.default_qconfig
    (module := stubs.prepare(module))(BATCH)
    trace = Classifier(module := stubs.convert(module)).trace(IMAGES)
    assert trace.activations == pytest.approx(module[:5](BATCH).dequantize().numpy())
    assert trace.logits == pytest.approx(module(BATCH).numpy())


def test_a_layer_that_merges_for_evaluation_is_left_as_it_was():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -0.37 if mode else 0.37
                self.merged = not mode
            return super().train(mode)

    module = Forked()
    module.head, module.twin = Merging(6, 5), Merging(6, 5).eval()
    before = {name: values.clone() for name, values in module.state_dict().items()}
    logits = Classifier(module).trace(IMAGES).logits
    assert all(map(torch.equal, before.values(), module.state_dict().values()))
    assert (module.head.merged, module.head.training, module.twin.merged, module.twin.training) == (
        False,
        True,
        True,
        False,
    )
    assert logits == pytest.approx(module.eval()(BATCH).detach().numpy(), abs=1e-4)


def test_a_compiled_network_inside_a_wrapper():
    wrapper = nn.Sequential(torch.compile(Forked(), backend="eager"))
    assert Classifier(wrapper).trace(IMAGES).probabilities == pytest.approx(OWN, abs=1e-5)


def test_nodes_out_of_order_lose_no_layer(tmp_path):
    trace = Classifier(graph(tmp_path / "m.onnx", branching(1.0), EYE), layers=["r"]).trace(ROWS)
    assert trace.logits == pytest.approx(ROWS.reshape(-1, 4) @ WEIGHTS, abs=1e-5)
    assert trace.layers["r"] == pytest.approx(ROWS.reshape(-1, 4))


def test_all_of_a_graph_is_in_its_identity(tmp_path):
    def identity(factor=1.0, word="a", value=1.0):
        words = helper.make_tensor("words", onnx.TensorProto.STRING, [1], [word.encode()])
        values, places = (
            numpy_helper.from_array(np.float32([value]), "s"),
            numpy_helper.from_array(np.array([0])),
        )
        sparse = [helper.make_sparse_tensor(values, places, [3])]
        return Classifier(
            graph(tmp_path / "m.onnx", branching(factor), EYE, words, sparse_initializer=sparse)
        ).identity()

    same, *others = identity(), identity(factor=2.0), identity(word="b"), identity(value=2.0)
    assert identity() == same and not any(same_model(same, other) for other in others)
    assert same_model(same[:64] + "-0123456789abcdef", same), "as it was stored without a fingerprint"


def test_scores_by_name_and_names_in_the_metadata(tmp_path):
    by_name = node("ZipMap p", "y", domain="ai.onnx.ml", classlabels_strings=["owl", "cat", "cat"])
    net = Classifier(graph(tmp_path / "m.onnx", [node("MatMul f w", "z"), node("Softmax z", "p"), by_name]))
    assert net.class_names == ["owl", "cat (1)", "cat (2)"]
    assert net.trace(ROWS).logits == pytest.approx(ROWS.reshape(-1, 4) @ WEIGHTS, abs=1e-5)
    model = onnx.load(path := graph(tmp_path / "m.onnx", [node("MatMul f w", "y")]))
    helper.set_model_props(model, {"names": "{1: 'b', 0: 'c', 2: 'a'}"})
    onnx.save(model, path)
    assert Classifier(path).class_names == ["c", "b", "a"]


def test_linked_weights_may_lie_only_with_the_model(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    model = onnx.load(graph(blobs / "one", [node("MatMul f w", "y")]), format="protobuf")
    onnx.save(
        model, blobs / "one", "protobuf", save_as_external_data=True, location="m.data", size_threshold=0
    )
    (snapshot / "m.onnx").symlink_to(blobs / "one")
    (snapshot / "m.data").symlink_to((blobs / "m.data").rename(blobs / "two"))
    assert Classifier(snapshot / "m.onnx").trace(ROWS).logits == pytest.approx(
        ROWS.reshape(-1, 4) @ WEIGHTS, abs=1e-5
    )
    (blobs / "two").rename(tmp_path / "elsewhere")
    (blobs / "two").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="is outside the model's folder"):
        Classifier(snapshot / "m.onnx")


def test_tflite_is_run_by_its_serving_signature_and_its_output_named_logits(tmp_path):
    class Two(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec((None, 4))])
        def embed(self, x):
            return {"features": x @ np.ones((4, 7), np.float32)}

        @tf.function(input_signature=[tf.TensorSpec((None, 4))])
        def serve(self, x):
            return {"a_side": x @ -WEIGHTS, "logits": x @ WEIGHTS, "other": x @ (WEIGHTS + 1)}

    two = Two()
    tf.saved_model.save(two, tmp_path, {"embed": two.embed, "serving_default": two.serve})
    (tmp_path / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert())
    logits = Classifier(tmp_path / "m.tflite").trace(ROWS).logits
    assert logits == pytest.approx(ROWS.reshape(-1, 4) @ WEIGHTS, abs=1e-5)


def test_a_file_of_keras_2_with_a_nested_network(tmp_path):
    layers, image = keras.layers, keras.Input((10, 10, 3))
    inner = keras.Model(image, layers.DepthwiseConv2D(3, activation="relu")(image))
    model = keras.Sequential([keras.Input((10, 10, 3)), inner, layers.GlobalMaxPooling2D(), layers.Dense(3)])
    model.save(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5", "r+") as stored:
        config = json.loads(stored.attrs["model_config"])
        nested = config["config"]["layers"][1]["config"]
        nested["layers"][1]["config"]["groups"] = 1
        nested |= {
            "input_layers": [[inner.layers[0].name, 0, 0]],
            "output_layers": [[inner.layers[1].name, 0, 0]],
        }
        stored.attrs.update(model_config=json.dumps(config), keras_version="2.4.0")
    assert Classifier(tmp_path / "m.h5").trace(IMAGES).logits == pytest.approx(
        model(IMAGES).numpy(), abs=1e-5
    )


def test_a_sound_hdf5_file_with_an_operation_is_not_called_damaged(tmp_path):
    image = keras.Input((4,))
    keras.Model(image, keras.layers.Dense(3)(image / 127.5)).save(tmp_path / "m.h5")
    with pytest.raises(ValueError, match=r"cannot rebuild from HDF5: save it with model\.save"):
        Classifier(tmp_path / "m.h5")
