"""Keras models that are easy to misread, against their own outputs."""

import hashlib
from itertools import combinations

import ml_dtypes
import numpy as np
import pytest
from scipy.special import softmax

from neuroprofile import Classifier, Trace
from neuroprofile.models.classifier import can_fine_tune, loss_gradient
from neuroprofile.models.keras import keras, tf
from neuroprofile.study.networks import build
from neuroprofile.study.recipe import Recipe
from neuroprofile.trace import same_model

layers = keras.layers
IMAGES = np.random.default_rng(0).normal(size=(9, 6, 6, 3)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")


def stack(*parts, shape=(6, 6, 3)):
    keras.utils.set_random_seed(0)
    flow = image = keras.Input(shape)
    for part in parts:
        flow = part(flow)
    return keras.Model(image, flow)


def mlp(*tail):
    return stack(layers.Flatten(), layers.Dense(8, "relu", name="hidden"), *tail)


def output_of(model, name, images=IMAGES):
    return keras.Model(model.input, model.get_layer(name).output)(images).numpy()


class PerClass(layers.Layer):
    def build(self, shape):
        self.w = self.add_weight((1, shape[-1]))

    def call(self, inputs):
        return inputs * self.w


class OwnHead(layers.Layer):
    def __init__(self, *outputs):
        super().__init__()
        self.counts = outputs

    def build(self, shape):
        self.w = self.add_weight((shape[-1], *self.counts))

    def call(self, inputs):
        return tf.reshape(tf.tensordot(inputs, self.w, 1), (-1, *(self.counts or [1])))


@pytest.mark.parametrize(
    "model",
    [
        lambda: mlp(layers.Dense(1, tf.nn.sigmoid)),
        lambda: mlp(layers.Dense(1), lambda z: keras.ops.sigmoid(z / 1.5)),
        lambda: mlp(layers.Dense(1), lambda z: 1 / (1 + keras.ops.exp(-z))),
        lambda: mlp(layers.Dense(1, "hard_sigmoid")),
        lambda: stack(
            layers.Conv2D(4, 3), layers.Conv2D(1, 1, activation="sigmoid"), layers.GlobalAvgPool2D()
        ),
        lambda: mlp(layers.Dense(3), lambda z: keras.ops.softmax(z / 2)),
    ],
    ids=["tf.nn", "temperature", "by hand", "hard", "pooled", "softmax with temperature"],
)
def test_probabilities_stay_the_models_own(model):
    own = (model := model())(IMAGES).numpy()
    assert Classifier(model).trace(IMAGES).probabilities[:, -own.shape[1] :] == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize("activation", [None, "tanh", "relu6"])
def test_a_small_score_is_not_taken_for_a_probability(activation):
    model = mlp(
        layers.Dense(
            1, activation, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(0.3)
        )
    )
    assert Classifier(model).trace(IMAGES).logits[:, 1:] == pytest.approx(model(IMAGES).numpy())


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("temperature", [False, True])
def test_a_softmax_in_half_precision_is_not_taken_twice(policy, temperature):
    ending = [layers.Rescaling(3, dtype=policy), layers.Softmax(dtype=policy), layers.Identity()]
    model = (
        mlp(layers.Dense(5, dtype=policy), *ending)
        if temperature
        else mlp(layers.Dense(5, "softmax", dtype=policy))
    )
    own = model(IMAGES).numpy().astype(float)
    assert Classifier(model).trace(IMAGES).probabilities == pytest.approx(own, abs=0.02)


def test_a_sigmoid_for_each_class_is_read_as_the_warning_says():
    model = mlp(layers.Dense(3, name="z"), layers.Activation("sigmoid"))
    with pytest.warns(UserWarning, match="one sigmoid for each class"):
        trace = Classifier(model).trace(IMAGES)
    assert trace.probabilities == pytest.approx(softmax(output_of(model, "z"), axis=1), abs=1e-5)


@pytest.mark.parametrize(
    "head",
    [
        lambda: [OwnHead(3)],
        lambda: [OwnHead()],
        lambda: [
            layers.Lambda(lambda x: x @ np.arange(24, dtype=np.float32).reshape(8, 3)),
            layers.Softmax(),
        ],
        lambda: [layers.Dense(12), layers.Lambda(lambda z: z[:, :3]), layers.Softmax()],
        lambda: [layers.Dense(12), lambda z: keras.ops.softmax(z[:, :3])],
        lambda: [layers.Dense(3), PerClass()],
    ],
    ids=["own matrix", "own vector", "constant", "some classes", "the same, bare", "calibrated"],
)
def test_the_profile_is_what_feeds_a_head_of_any_kind(head):
    model = mlp(*head())
    assert Classifier(model).trace(IMAGES).activations == pytest.approx(output_of(model, "hidden"), abs=1e-5)


def test_a_quantised_model_is_watched_too():
    model = mlp(layers.Dense(3))
    model.quantize("int8")
    assert Classifier(model).trace(IMAGES).activations == pytest.approx(output_of(model, "hidden"), abs=1e-5)


def test_a_reshape_keeps_the_channels_last():
    model = stack(layers.Flatten(), layers.Reshape((3, 6, 6), name="grid"), layers.Flatten(), layers.Dense(2))
    expected = IMAGES.reshape(-1, 18, 6).mean(axis=1)
    assert Classifier(model, layer="grid").trace(IMAGES).activations == pytest.approx(expected, abs=1e-5)


def test_a_relu_among_channels_first_is_averaged_by_channel():
    convolution = layers.Conv2D(4, 3, data_format="channels_first")
    model = stack(convolution, layers.ReLU(name="relu"), layers.Flatten(), layers.Dense(2), shape=(3, 6, 6))
    expected = output_of(model, "relu", IMAGES.transpose(0, 3, 1, 2))
    trace = Classifier(model, layer="relu", layers=["relu"]).trace(IMAGES)
    assert trace.activations == pytest.approx(expected.mean(axis=(2, 3)), abs=1e-5)
    assert trace.layers["relu"][:, 4:] == pytest.approx(expected.std(axis=(2, 3)), abs=1e-5)


def test_a_global_channels_first_leaves_our_network_as_it_is():
    recipe = Recipe(
        network="cnn",
        width=4,
        activation="relu",
        batch_norm=False,
        epochs=1,
        batch_size=1,
        learning_rate=1,
        seed=0,
    )
    usual = [weight.shape for weight in build(recipe, (60, 50, 3), 2).weights]
    keras.config.set_image_data_format("channels_first")
    try:
        assert [weight.shape for weight in build(recipe, (60, 50, 3), 2).weights] == usual
    finally:
        keras.config.set_image_data_format("channels_last")


def test_auto_layers_are_the_ends_of_blocks():
    def block(name):
        def apply(x):
            inner = layers.Conv2D(4, 3, padding="same")(
                layers.Conv2D(4, 3, padding="same", activation="relu")(x)
            )
            return layers.ReLU(name=name)(layers.Add()([x, inner]))

        return apply

    stem = layers.Conv2D(4, 3), layers.ReLU(name="stem")
    model = stack(*stem, block("first"), block("second"), layers.GlobalAvgPool2D(), layers.Dense(3))
    trace = Classifier(model, layers="auto").trace(IMAGES)
    assert list(trace.layers) == ["stem", "first", "second"]
    first = output_of(model, "first")
    expected = np.hstack([first.mean(axis=(1, 2)), first.std(axis=(1, 2))])
    assert trace[2:].layers["first"] == pytest.approx(expected[2:], abs=1e-5)
    assert Classifier(model).trace(IMAGES).layers == {}


def always_training(kind):
    class Forced(kind):
        def call(self, inputs):
            return super().call(inputs, training=True)

    return Forced


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (lambda: [always_training(layers.Dropout)(0.5, name="mc"), layers.Dense(3)], "two calls.*'mc'"),
        (lambda: [always_training(layers.BatchNormalization)(name="bn"), layers.Dense(3)], "its batch.*'bn'"),
        (lambda: [layers.Dense(3, "softmax"), layers.Rescaling(100)], "sum to 100"),
        (lambda: [layers.Dense(1), lambda z: keras.ops.cast(z > 0, "float32")], "decisions, not scores"),
    ],
)
def test_the_self_check_names_the_cause(tail, message):
    with pytest.raises(ValueError, match=message):
        Classifier(mlp(*tail())).trace(IMAGES)


def test_outputs_that_stop_being_probabilities_are_refused():
    model = mlp(
        layers.Dense(1, kernel_initializer=keras.initializers.Constant(-1e-5)),
        lambda z: keras.ops.tanh(z + 0.5) / 2,
    )
    with pytest.raises(ValueError, match="seemed to come from a sigmoid"):
        Classifier(model).trace(IMAGES * 1e6)


def test_nan_in_a_weight_is_refused_by_name():
    model = mlp(layers.Dense(3))
    model.weights[0][0, 0].assign(np.nan)
    with pytest.raises(ValueError, match="hidden/kernel holds NaN"):
        Classifier(model).trace(IMAGES)


@pytest.mark.parametrize(("shape", "image"), [((6, 6, 3), IMAGES[0]), ((6, 6, 1), IMAGES[0, ..., 0])])
def test_one_image_is_told_of_its_batch_axis(shape, image):
    with pytest.raises(ValueError, match="batch axis is missing"):
        Classifier(stack(layers.Flatten(), layers.Dense(3), shape=shape)).trace(image)


def test_identity_follows_what_the_model_computes_and_survives_saving(tmp_path):
    firsts = [layers.Rescaling(1 / 255), lambda x: x / 127, layers.Activation("tanh")]
    models = [stack(first, layers.Flatten(), layers.Dense(3)) for first in firsts]
    for model in models:
        model.set_weights(models[0].get_weights())
    identities = [Classifier(model).identity() for model in models]
    assert not any(same_model(a, b) for a, b in combinations(identities, 2))
    models[0].save(tmp_path / "m.keras")
    assert Classifier(tmp_path / "m.keras", layers="auto").trace(IMAGES).identity == identities[0]


def test_a_stored_hash_of_weights_layer_and_scale_matches():
    model = mlp(layers.Dense(3))
    stored = hashlib.sha256(b"('hidden', 0.5)")
    for weight in model.get_weights():
        stored.update(repr(weight.shape).encode() + weight.tobytes())
    assert same_model(stored.hexdigest(), Classifier(model, layer="hidden", input_scale=0.5).identity())
    assert not same_model(stored.hexdigest(), Classifier(model, layer="hidden").identity())


def test_an_operation_without_a_gradient_rules_out_only_what_lies_behind_it():
    def stuck(x):
        return tf.raw_ops.AdjustHue(images=x, delta=0.1)

    net = Classifier(stack(layers.Lambda(stuck), layers.Flatten(), layers.Dense(3)))
    assert loss_gradient(net, (6, 6, 3)) is None
    frozen = mlp(layers.Dense(3))
    assert can_fine_tune(Classifier(frozen), (6, 6, 3))
    frozen.trainable = False
    assert not can_fine_tune(Classifier(frozen), (6, 6, 3))


def test_a_lambda_as_the_loss_needs_no_trust(tmp_path):
    model = mlp(layers.Dense(3))
    model.compile("sgd", lambda truth, guess: (truth - guess) ** 2)
    model.save(tmp_path / "m.keras")
    assert Classifier(tmp_path / "m.keras").trace(IMAGES).logits == pytest.approx(
        model(IMAGES).numpy(), abs=1e-5
    )


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_file_with_a_tf_nn_activation_gets_the_real_cause(tmp_path, name):
    mlp(layers.Dense(3, tf.nn.softmax)).save(tmp_path / name)
    with pytest.raises(ValueError, match=r"softmax_v2 as an activation.*tf\.nn"):
        Classifier(tmp_path / name)


def test_a_trace_takes_bfloat16():
    values = np.array([[0.5, 2.0]], ml_dtypes.bfloat16)
    trace = Trace(values, tf.constant(values), layers={"a": values})
    assert trace.activations.tolist() == trace.logits.tolist() == trace.layers["a"].tolist() == [[0.5, 2]]


def test_a_flipped_bit_among_the_weights_is_called_damage(tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(3)])
    model.save(path := tmp_path / "mine.keras")
    content = bytearray(path.read_bytes())
    content[content.index(model.get_weights()[0].tobytes()[:16])] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"mine\.keras is damaged"):
        Classifier(path)


def test_many_models_in_one_process_cause_no_warning_about_retracing(caplog):
    for _ in range(8):
        Classifier(stack(layers.Flatten(), layers.Dense(4, "relu"), layers.Dense(3))).trace(IMAGES)
    assert "retracing" not in caplog.text
