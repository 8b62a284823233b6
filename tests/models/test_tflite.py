import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from neuroprofile import Classifier
from neuroprofile.models.keras import keras, tf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    layers, image = keras.layers, keras.Input((6, 6, 3))
    stem = layers.Conv2D(4, 3, activation="relu")(image)
    block = layers.ReLU()(layers.Add()([stem, layers.Conv2D(4, 3, padding="same")(stem)]))
    return keras.Model(image, layers.Dense(3, "softmax")(layers.GlobalAvgPool2D()(block)))


@pytest.mark.parametrize(("integers", "within"), [(False, 1e-5), (True, 0.05)])
def test_a_converted_model_gives_its_own_outputs_and_its_sources_trace(
    model, images, tmp_path, integers, within
):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if integers:
        converter.optimizations, converter.representative_dataset = (
            [tf.lite.Optimize.DEFAULT],
            lambda: [[images]],
        )
        converter.inference_input_type = converter.inference_output_type = tf.int8
    (path := tmp_path / "m.tflite").write_bytes(converter.convert())
    trace, source = (Classifier(each, layers="auto").trace(images) for each in (path, model))
    assert trace.logits == pytest.approx(source.logits, abs=within)
    assert trace.activations == pytest.approx(source.activations, abs=within)
    assert np.array([*trace.layers.values()]) == pytest.approx(
        np.array([*source.layers.values()]), abs=within
    )

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (given,), (got,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero = given["quantization"]
    interpreter.set_tensor(
        given["index"], np.int8(np.rint(images[:1] / scale) + zero) if integers else images[:1]
    )
    interpreter.invoke()
    own = interpreter.get_tensor(got["index"])
    own = (own + 128.0) / 256 if integers else own
    assert trace.probabilities[:1] == pytest.approx(own, abs=1 / 256 if integers else 1e-6)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "m.tflite").write_bytes(b"<html> not found </html>")
    with pytest.raises(ValueError, match=r"m\.tflite is damaged"):
        Classifier(tmp_path / "m.tflite")
