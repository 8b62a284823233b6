import json
import zipfile

import h5py
import numpy as np
import pytest
from scipy.special import expit, softmax

from neuroprofile import Classifier
from neuroprofile.models.keras import keras, tf

layers = keras.layers
IMAGES = np.random.default_rng(0).integers(0, 256, (5, 6, 6, 1), np.uint8)
# Saving as .h5, and Keras's own conversions under NumPy 2, warn; neither is ours to mend.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")


def mlp(*tail, shape=(6, 6, 1)):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input(shape), layers.Flatten(), layers.Dense(8, "relu", name="hidden"), *tail]
    )


def by_hand(model, images=IMAGES, scale=1 / 255):
    """The hidden activations and logits of `mlp`, in NumPy."""
    weights = model.get_weights()
    hidden = np.maximum(images.reshape(len(images), -1) * scale @ weights[0] + weights[1], 0)
    return hidden, hidden @ weights[-2] + weights[-1]


def assert_traces(trace, hidden, logits):
    assert trace.activations == pytest.approx(hidden, abs=1e-4)
    assert trace.logits == pytest.approx(logits, abs=1e-4)


def traced(model, **options):
    return Classifier(model, input_scale=1 / 255, **options).trace(IMAGES)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.flatten, self.hidden, self.head = layers.Flatten(), layers.Dense(8, "relu"), layers.Dense(3)

    def call(self, images):
        return tf.nn.softmax(self.head(self.hidden(self.flatten(images))))


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_reloaded_sequential_with_dropout(tmp_path, name):
    model = mlp(layers.Dropout(0.5), layers.Dense(3, "softmax"))
    model.save(tmp_path / name)
    net = Classifier(tmp_path / name, input_scale=1 / 255)
    assert_traces(net.trace(IMAGES), *by_hand(model))
    assert np.array_equal(net.trace(IMAGES).activations, net.trace(IMAGES).activations)
    assert net.identity() == Classifier(model, input_scale=1 / 255).identity()


@pytest.mark.parametrize(
    "tail",
    [
        lambda: [layers.Dense(3)],
        lambda: [layers.Dense(3, "softmax")],
        lambda: [layers.Dense(3, "log_softmax")],
        lambda: [layers.Dense(3), layers.Softmax()],
        lambda: [layers.Dense(3), layers.Activation("softmax")],
    ],
)
def test_any_way_to_write_the_head_gives_the_same_trace(tail):
    model = mlp(*tail())
    hidden, logits = by_hand(model)
    assert_traces(traced(model), hidden, logits)
    assert traced(model).probabilities == pytest.approx(softmax(logits, axis=1), abs=1e-5)


def test_logits_survive_a_saturated_softmax():
    model = mlp(layers.Dense(3, "softmax"))
    logits = by_hand(model, scale=100.0)[1]
    assert Classifier(model, input_scale=100).trace(IMAGES).logits == pytest.approx(logits, rel=1e-3)


def test_a_functional_model_with_a_bare_softmax_and_named_input():
    inner = mlp(layers.Dense(3))
    image = keras.Input((6, 6, 1), name="image")
    assert_traces(traced(keras.Model({"image": image}, [keras.ops.softmax(inner(image))])), *by_hand(inner))


def test_batch_norm_runs_in_inference_mode_and_the_model_is_unchanged():
    model = mlp(layers.BatchNormalization(epsilon=1e-12), layers.Dense(3, "softmax"))
    model.layers[2].set_weights([np.ones(8), np.zeros(8), np.full(8, 2.0), np.full(8, 4.0)])
    config, weights, output = model.get_config(), model.get_weights(), model(IMAGES / 255).numpy()
    assert traced(model).activations == pytest.approx((by_hand(model)[0] - 2) / 2, abs=1e-4)
    assert model.get_config() == config and np.array_equal(model(IMAGES / 255), output)
    assert all(np.array_equal(a, b) for a, b in zip(weights, model.get_weights(), strict=True))
    assert not any("call" in vars(layer) for layer in model.layers)


@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_one_output_is_two_classes(activation):
    model = mlp(layers.Dense(1, activation))
    logit = by_hand(model)[1][:, 0]
    assert traced(model).logits == pytest.approx(np.column_stack([0 * logit, logit]), abs=1e-4)
    assert traced(model).probabilities[:, 1] == pytest.approx(expit(logit), abs=1e-5)


@pytest.mark.parametrize(("units", "activation"), [(1, "sigmoid"), (3, "softmax")])
def test_an_average_of_heads_keeps_its_probabilities(units, activation):
    hidden = mlp()(image := keras.Input((6, 6, 1)))
    model = keras.Model(image, layers.Average()([layers.Dense(units, activation)(hidden) for _ in range(2)]))
    assert traced(model).probabilities[:, -units:] == pytest.approx(model(IMAGES / 255).numpy(), abs=1e-5)


def test_layers_of_a_nested_backbone_are_averaged_per_channel(tmp_path):
    conv = layers.Conv2D(4, 3, activation="relu", name="conv")
    backbone = keras.Sequential(
        [keras.Input((6, 6, 1)), conv, layers.MaxPooling2D(name="pool")], name="backbone"
    )
    image = keras.Input((6, 6, 1))
    keras.Model(image, layers.Dense(3, "softmax")(layers.Flatten()(backbone(image)))).save(
        tmp_path / "m.keras"
    )
    path, pooled = tmp_path / "m.keras", backbone(IMAGES / 255).numpy()
    assert traced(path).activations == pytest.approx(pooled.reshape(5, -1), abs=1e-5)
    assert traced(path, layer="backbone").activations == pytest.approx(pooled.mean(axis=(1, 2)), abs=1e-5)
    for name in ("conv", "backbone/conv"):
        expected = conv(IMAGES / 255).numpy().mean(axis=(1, 2))
        assert traced(path, layer=name).activations == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match=r"no layer named 'cnv'.*backbone/conv, backbone/pool"):
        Classifier(path, layer="cnv")


def test_a_convolutional_head_followed_by_pooling():
    stack = [layers.Conv2D(4, 3), layers.Conv2D(3, 1), layers.GlobalAveragePooling2D()]
    logits = keras.Sequential([keras.Input((6, 6, 1)), *stack])(IMAGES / 255).numpy()
    trace = traced(keras.Sequential([keras.Input((6, 6, 1)), *stack, layers.Softmax()]))
    assert_traces(trace, stack[0](IMAGES / 255).numpy().mean(axis=(1, 2)), logits)


def test_a_subclassed_model_works_as_an_object_but_not_as_a_file(tmp_path):
    model = Subclassed()
    Classifier(model).identity()  # which must not build it for images of another size
    trace = traced(model)
    assert_traces(trace, *by_hand(model))
    model.save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match=r"subclassed model \(Subclassed\).*pass the object"):
        Classifier(tmp_path / "m.keras")


@pytest.mark.parametrize("shape", [(6, 6), (36,), (1, 6, 6)])
def test_images_are_reshaped_to_fit(shape):
    model = mlp(layers.Dense(3), shape=shape)
    assert_traces(traced(model), *by_hand(model))


def test_channels_first_transposes_and_other_sizes_are_refused():
    colour = np.random.default_rng(0).random((2, 4, 5, 3))
    model = mlp(layers.Dense(3), shape=(3, 4, 5))
    assert_traces(Classifier(model).trace(colour), *by_hand(model, colour.transpose(0, 3, 1, 2), scale=1))
    with pytest.raises(ValueError, match=r"\(3, 4, 5\).*\(6, 6, 1\)"):
        traced(model)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_layer_needs_trust(tmp_path, name):
    model = mlp(layers.Lambda(lambda x: x * 2, output_shape=(8,)), layers.Dense(3))
    model.save(tmp_path / name)
    with pytest.raises(ValueError, match=r"Lambda.*--trust-model"):
        Classifier(tmp_path / name)
    assert traced(tmp_path / name, trust=True).activations == pytest.approx(2 * by_hand(model)[0], abs=1e-4)


def test_files_that_are_no_usable_model_say_which_kind_they_are(tmp_path):
    model = mlp(layers.Dense(3))
    model.save_weights(tmp_path / "m.weights.h5")
    tf.saved_model.save(tf.Module(), str(tmp_path / "exported"))
    image = keras.Input((6,))
    keras.Model(image, [layers.Dense(3)(image), layers.Dense(2)(image)]).save(tmp_path / "two.keras")
    model.save(tmp_path / "old.h5")
    with h5py.File(tmp_path / "old.h5", "a") as stored:
        stored.attrs["keras_version"] = "1.2.2"
        stored.attrs["model_config"] = stored.attrs["model_config"].replace('"units"', '"output_dim"')
    with zipfile.ZipFile(tmp_path / "hollow.keras", "w") as archive:
        archive.writestr("metadata.json", json.dumps({}))
    (tmp_path / "cut.keras").write_bytes((tmp_path / "two.keras").read_bytes()[:200])
    (tmp_path / "m.txt").write_text("")
    for name, message in [
        ("m.weights.h5", "weights only"),
        ("exported", "SavedModel"),
        ("two.keras", "2 outputs"),
        ("old.h5", r"saved by Keras 1\.2\.2"),
        ("hollow.keras", "damaged"),
        ("cut.keras", "truncated"),
        ("m.txt", r"Name a \.keras, \.h5, \.onnx"),
        ("missing.keras", "does not exist"),
    ]:
        with pytest.raises(ValueError, match=message):
            Classifier(tmp_path / name)


def test_a_model_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    (model := mlp(layers.Dense(3))).save(tmp_path / "m.keras")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    logits = Classifier("~/m.keras", input_scale=1 / 255).trace(IMAGES).logits
    assert logits == pytest.approx(by_hand(model)[1], abs=1e-5)


def test_a_long_loop_reuses_one_traced_function():
    calls = []

    class Counting(layers.Layer):
        def call(self, inputs):
            calls.append(1)
            return inputs

    net = Classifier(mlp(Counting(), layers.Dense(3)))
    net.trace(IMAGES)
    before = len(calls)
    assert [len(net.trace(IMAGES[:n])) for n in range(6)] == list(range(6))
    assert len(calls) == before


def test_a_live_model_is_saved_only_if_its_file_opens_without_our_code(tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class Doubling(layers.Layer):
        def call(self, inputs):
            return 2 * inputs

    tails = [layers.Lambda(lambda x: x * 2), Doubling(), layers.Activation(tf.nn.softmax)]
    tails.append(layers.Activation(lambda x: x * 2))
    for model in (Subclassed(), *(mlp(layers.Dense(3), tail) for tail in tails)):
        with pytest.raises(ValueError, match="cannot be saved as a file"):
            Classifier(model).backend.save(tmp_path / "m.keras")
    assert not any(tmp_path.iterdir())
    Classifier(model := mlp(layers.Dense(3))).backend.save(tmp_path / "m.keras")
    assert_traces(traced(tmp_path / "m.keras"), *by_hand(model))


@pytest.mark.parametrize("n", [9, 121])
def test_filling_a_batch_up_to_a_round_size_leaves_no_mark(n):
    model = mlp(layers.Dense(3))
    images = np.random.default_rng(n).integers(0, 256, (n, 6, 6, 1), np.uint8)
    assert_traces(Classifier(model, input_scale=1 / 255).trace(images), *by_hand(model, images))
