import numpy as np
import pytest
from sklearn.datasets import load_digits

from neuroprofile.checks import BadInput
from neuroprofile.models.keras import keras
from neuroprofile.study.folder import Run
from neuroprofile.study.inputs import load_inputs
from neuroprofile.study.stage import Stage

DIGITS = load_digits()
IMAGES, LABELS = (DIGITS.images[:600, ..., None] * 255 / 16).round().astype(np.uint8), DIGITS.target[:600]
GOOD = {"x": IMAGES, "y": LABELS}
OTHERS = {"x": (DIGITS.images[600:800, ..., None] * 255 / 16).round(), "y": DIGITS.target[600:800]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The file of a model trained on 0..1, briefly enough to leave it some errors."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Flatten(), keras.layers.Dense(16, activation="relu", name="hidden")]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers, keras.layers.Dense(10, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.fit(IMAGES / 255, LABELS, epochs=4, verbose=0)
    path = tmp_path_factory.mktemp("model") / "mine.keras"
    model.save(path)
    return str(path)


@pytest.fixture
def checked(tmp_path, folder):
    """The inputs that these arrays and settings give, and the warnings about them."""

    def load(train=GOOD, test=OTHERS, **settings):
        paths = {"train": str(tmp_path / "train.npz"), "test": str(tmp_path / "test.npz")}
        np.savez(paths["train"], **train)
        np.savez(paths["test"], **test)
        stage = Stage("01_train", {"run_dir": folder, **paths, **settings})
        return load_inputs(stage), "\n".join(stage.warnings)

    return load


def test_data_alone_sets_the_classes_and_the_scale(checked):
    inputs, warnings = checked()
    dataset = inputs.dataset
    assert (inputs.net, dataset.is_paper_data, warnings) == (None, False, "")
    assert (dataset.class_names, dataset.image_shape) == (list("0123456789"), [8, 8, 1])
    assert dataset.input_scale == 1 / 255


def test_a_run_leaves_duplicates_out(checked):
    rows = [*range(len(OTHERS["x"])), 3]
    inputs, warnings = checked(test={name: values[rows] for name, values in OTHERS.items()})
    assert len(inputs.test) == len(rows) - 1
    assert "1 test image, as each is a duplicate of another" in warnings


def test_a_subset_remembers_its_rows(checked):
    train = checked(train_size=50)[0].train
    assert len(set(train.rows)) == 50
    assert np.array_equal(train.images, IMAGES[train.rows])
    assert np.array_equal(train.labels, LABELS[train.rows])


def test_a_test_set_that_lacks_a_class_keeps_the_training_sets_order(checked):
    names = np.array(["owl", "cat", "dog"])
    inputs, _ = checked({"x": IMAGES[:3], "y": names}, {"x": IMAGES[5:7], "y": names[[0, 2]]})
    assert inputs.dataset.class_names == ["cat", "dog", "owl"]
    assert inputs.test.labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ({"x": IMAGES}, GOOD, r"train\.npz has no labels"),
        (GOOD, {"x": IMAGES}, r"test\.npz has no labels"),
        (GOOD, GOOD | {"x": IMAGES[:, :7]}, r"shape \(8, 8, 1\), but the test images \(7, 8, 1\)"),
        (GOOD | {"x": IMAGES * 0}, GOOD, "Every pixel of the training images is 0"),
        (GOOD | {"y": LABELS * 0}, GOOD | {"y": LABELS * 0}, "at least two classes"),
        (
            GOOD,
            GOOD | {"y": np.where(LABELS, "cat", "dog")},
            r"names its classes, but .*train\.npz numbers them",
        ),
    ],
)
def test_data_that_cannot_be_studied(checked, train, test, message):
    with pytest.raises(BadInput, match=message):
        checked(train, test)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (GOOD | {"y": LABELS + 1}, {}, "labels run from 1 to 10, but the model has 10 outputs"),
        (GOOD | {"y": LABELS % 2}, {"classes": "even,odd"}, "10 outputs, but there are 2 classes"),
        (
            GOOD | {"x": IMAGES[:, :7]},
            {},
            r"takes inputs of shape \(8, 8, 1\), but the images have shape \(7, 8",
        ),
    ],
)
def test_data_that_does_not_fit_the_model(checked, model, data, settings, message):
    with pytest.raises(BadInput, match=message):
        checked(data, data, model=model, **settings)


def test_a_wrong_layer_name_is_found_before_training(checked, folder):
    manifest = Run(folder).manifest
    manifest.settings["layer"] = "conv9"
    manifest.save()
    with pytest.raises(BadInput, match=r"no layer named 'conv9'\. Choose from: conv1"):
        checked()


def test_the_right_scale_gives_no_warning(checked, model):
    assert checked(model=model, input_scale="1/255")[1] == ""


@pytest.mark.parametrize(
    ("change", "scale", "message"),
    [
        ({}, 1, "--input-scale 1/255 fits this model better than --input-scale 1:"),
        ({"x": IMAGES / 255}, "1/255", "--input-scale 1 fits this model better"),
        ({"y": (LABELS + 3) % 10}, "1/255", "outputs stand for 3,4,5,6"),
    ],
)
def test_a_misread_model_stops_a_run_too(checked, model, change, scale, message):
    with pytest.raises(BadInput, match=message):
        checked(GOOD | change, GOOD | change, model=model, input_scale=scale)


def test_sets_on_different_scales_stop_it_unless_the_user_insists(checked):
    scaled = OTHERS | {"x": OTHERS["x"] / 255}
    with pytest.raises(BadInput, match="from 0 to 1, but 0 to 255 is expected"):
        checked(test=scaled)
    assert "--despite pixels" in checked(test=scaled, despite="pixels")[1]


def test_training_images_leave_the_test_set(checked):
    inputs, warnings = checked(test={name: np.concatenate([GOOD[name][:30], OTHERS[name]]) for name in GOOD})
    assert inputs.test.rows.tolist() == list(range(30, 230)) and "30 test images" in warnings
