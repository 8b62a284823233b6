"""TFLite files written by hand, which need no TensorFlow."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from neuroprofile import Classifier


def test_an_lstm_starts_afresh_for_each_image(tmp_path):
    path = tmp_path / "m.tflite"
    gates = np.random.default_rng(0).normal(size=(12, 3, 3)).astype(np.float32)
    stored = [*gates[:8], *gates[8:, 0]]
    options = schema.UnidirectionalSequenceLSTMOptionsT()
    options.fusedActivationFunction = schema.ActivationFunctionType.TANH
    wiring = [0, *range(4, 12), -1, -1, -1, *range(12, 16), -1, -1, 16, 17, -1, -1, -1, -1]
    lstm = {
        "builtinOptionsType": schema.BuiltinOptions.UnidirectionalSequenceLSTMOptions,
        "builtinOptions": options,
    }
    write_graph(
        path, {"builtinCode": schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM}, wiring, stored, **lstm
    )
    net, own = Classifier(path), []
    for image in (images := gates[:4]):
        (fresh := Interpreter(str(path))).allocate_tensors()
        fresh.set_tensor(0, image[None])
        fresh.invoke()
        own.append(fresh.get_tensor(3)[0])
    assert net.trace(images).logits == pytest.approx(np.array(own), abs=1e-5)


def test_an_operator_that_needs_a_delegate_is_named(tmp_path):
    code = {"builtinCode": schema.BuiltinOperator.CUSTOM, "customCode": b"edgetpu-custom-op"}
    write_graph(tmp_path / "m.tflite", code, [0], [])
    with pytest.raises(ValueError, match=r"delegate.*edgetpu-custom-op"):
        Classifier(tmp_path / "m.tflite")


def write_graph(path, code, inputs, stored, **options):
    """Tensor 0 (1, 3, 3), through one operator to tensor 1, then by the weights 2 to the scores 3. Then two states."""

    def made(kind, **fields):
        vars(thing := kind()).update(fields)
        return thing

    arrays = dict(enumerate(stored, 4)) | {2: np.arange(18, dtype=np.float32).reshape(2, 9)}
    shapes = [(1, 3, 3), (1, 3, 3), (2, 9), (1, 2), *(each.shape for each in stored), (1, 3), (1, 3)]
    buffers = [
        made(schema.BufferT, data=arrays[k].view(np.uint8).ravel() if k in arrays else None)
        for k in range(len(shapes))
    ]
    tensors = [
        made(schema.TensorT, shape=x, buffer=k * (k in arrays), isVariable=k > 3 + len(stored))
        for k, x in enumerate(shapes)
    ]
    steps = [
        made(schema.OperatorT, inputs=inputs, outputs=[1], **options),
        made(schema.OperatorT, opcodeIndex=1, inputs=[1, 2, -1], outputs=[3]),
    ]
    codes = [code, {"builtinCode": schema.BuiltinOperator.FULLY_CONNECTED}]
    model = made(
        schema.ModelT,
        version=3,
        buffers=buffers,
        subgraphs=[made(schema.SubGraphT, tensors=tensors, operators=steps, inputs=[0], outputs=[3])],
        operatorCodes=[
            made(schema.OperatorCodeT, **x, deprecatedBuiltinCode=x["builtinCode"]) for x in codes
        ],
    )
    (builder := flatbuffers.Builder()).Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
