"""The study's settings and presets. They extend those that it shares with an audit."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from neuroprofile.audit.settings import (
    Count,
    Number,
    Place,
    SharedSettings,
    Values,
    Whole,
    setting,
)
from neuroprofile.changes.families import require_grids
from neuroprofile.checks import require_choice
from neuroprofile.images.geometric import Rotation
from neuroprofile.serving.sources import SOURCES
from neuroprofile.study.additions import ADDITIONS, absolute_references

# Settings that say where something is. A stage's results do not depend on that.
PLACES = (*SOURCES, "data_dir", "network_cache", "sweep")
# Settings whose one value is a list. In a sweep, a list of such lists gives the values to try.
LISTS = ("classes", "image_shape", "mean", "std", "resize", "crop", "layers", "despite", *ADDITIONS)
References = Annotated[list[str] | None, BeforeValidator(absolute_references)]
NoiseKind = Literal["uniform", "by_column", "reseeded", "gaussian", "shuffled"]


class Settings(SharedSettings):
    """The settings of `neuroprofile run`. Their defaults are the preset "paper"."""

    # The data and the network
    data: Literal["fashion-mnist", "digits"] = setting(
        "fashion-mnist", "The built-in data set: `fashion-mnist`, or scikit-learn's `digits`."
    )
    data_dir: Place | None = setting(
        None,
        "A folder that holds Fashion-MNIST's files. The environment variable `NEUROPROFILE_DATA` can name it too.",
    )
    train_size: Count | None = setting(
        None, "Use a random sample of this many training images. By default all are used."
    )
    network: Literal["cnn", "mlp"] = setting(
        "cnn",
        "The architecture to train: `cnn` has two convolutional layers, and `mlp` has a dense layer of 256 "
        "neurons in their place.",
    )
    width: Count = setting(
        1024, "The number of neurons in the penultimate layer, whose activations are analysed."
    )
    activation: Literal["relu", "tanh"] = setting(
        "relu", "The activation function of every hidden layer: `relu` or `tanh`."
    )
    batch_norm: bool = setting(False, "Add batch normalisation before the output layer.")
    epochs: Count = setting(14, "The number of training epochs.")
    batch_size: Count = setting(128, "The batch size for training.")
    learning_rate: Number = setting(2.5e-3, "Adam's initial learning rate, which follows a cosine decay.")
    network_cache: Place | None = setting(
        None, "A folder in which trained networks are cached, so that several runs can share them."
    )

    # The paper's histograms
    c: Number = setting(
        1.0, "The bin width of each neuron's histogram, in standard deviations of its activations."
    )
    floor: Number = setting(
        1e-45, "The probability that is assigned to an activation which falls in an empty bin.", le=1
    )
    normalization: Literal["class", "printed"] = setting(
        "class",
        "How bin counts become probabilities (the paper's Eq. 5). `class` divides by the number of images "
        "in the class, and `printed` follows the formula as printed.",
    )
    spread: Literal["std", "printed", "robust"] = setting(
        "std",
        "How a neuron's spread is measured (Eq. 2). `std` is the standard deviation, and `printed` follows "
        "the formula as printed. `robust` first clips the activations to their 1st and 99th percentiles.",
    )
    binning: Literal["floor", "truncate"] = setting(
        "floor",
        "How an activation is assigned to a bin (Eq. 4). `floor` rounds down, and `truncate` rounds towards zero.",
    )
    constant_neurons: Literal["exact", "ignore"] = setting(
        "exact",
        "How to treat a neuron that is constant within a class. `exact` treats any other value as falling "
        "in an empty bin, and `ignore` leaves the neuron out.",
    )
    correct_only: bool = setting(
        True,
        "Use only correctly classified images, both to fit the histograms and in the `train` and `test` sets.",
    )

    # The derived sets and their statistics
    border: Literal["fill", "reflect"] = setting(
        "fill",
        "How to fill the border that a rotation, translation or scaling exposes. `fill` uses the lowest "
        "pixel value, and `reflect` mirrors the image.",
    )
    noise_size: Count | None = setting(
        None, "The number of random noise images. The default is the number of training images."
    )
    noise_kind: NoiseKind = setting(
        "uniform",
        "How noise images are drawn. `uniform` and `gaussian` name the distribution of the pixels, and "
        "`shuffled` permutes the pixels of real images. `by_column` and `reseeded` are uniform too, but "
        "use the random generator differently.",
    )
    rotation_size: Count | None = setting(
        None,
        "The number of training images that are rotated to make the `rotation` set. By default all "
        "correctly classified ones are.",
    )
    rotation_step: Number = setting(
        10.0, "The step between the angles of the `rotation` set, in degrees.", le=360
    )
    rotation_limit: Number = setting(350.0, "The largest angle for the `rotation` set, in degrees.", le=360)
    rotation_direction: Literal["ccw", "cw", "both"] = setting(
        "ccw",
        "The direction of rotation for the `rotation` set: `ccw` (counter-clockwise), `cw` (clockwise) or `both`.",
    )
    bounded_size: Count = setting(
        10_000, "The number of training images that are rotated to make the `rotation_bounded` set."
    )
    bounded_step: Number = setting(
        1.0, "The step between the angles of the `rotation_bounded` set, in degrees.", le=180
    )
    bounded_limit: Number = setting(
        30.0, "The largest angle for the `rotation_bounded` set, in degrees in either direction.", le=180
    )
    alpha: Number = setting(
        0.05, "The significance level of the tests, before the correction for testing several classes.", le=1
    )

    # The search for failures, and fine-tuning
    changes: References = setting(
        None, "[Your own transformations](extending.md) to add, as `file.py:name,...`."
    )
    max_attack: Number = setting(
        0.05, "The L-infinity bound of the FGSM and PGD attacks, as a fraction of the pixel range.", le=1
    )
    attack_steps: Count = setting(10, "The number of steps of the PGD attack.")
    search_size: Count = setting(
        2000,
        "The number of test images for which to search for the weakest transformation that "
        "causes a misclassification.",
    )
    search_budget: Count = setting(
        200, "The number of random combinations of rotation, translation and scaling to try on each image."
    )
    max_pixel_noise: Number = setting(
        0.2,
        "The largest root mean square of the noise in the transformation `pixel_noise`, as "
        "a fraction of the pixel range.",
        le=1,
    )
    approximate: bool = setting(
        False,
        "Use the faster [coarse-to-fine search](transformations.md#the-search), which can miss failures.",
    )
    fine_tune: bool = setting(
        True, "Run the experiment that fine-tunes the network on the failures that the search found."
    )
    fine_tune_sources: Count = setting(
        3000, "The number of training images that are searched for failures to fine-tune on."
    )
    fine_tune_steps: Count = setting(600, "The number of fine-tuning steps, each with a batch of 128 images.")
    fine_tune_checks: Count = setting(
        1000, "The number of test images that are searched for failures after fine-tuning."
    )

    # The benchmark of detectors, and the later stages
    split_seed: Whole = setting(
        0,
        "The seed that splits the test images into parts for tuning, calibration and evaluation. It is "
        "separate from `seed`, so that runs with different seeds share one split.",
    )
    min_class_size: Count = setting(
        100,
        "The number of calibration images that a class needs for p-values of its own. A class with fewer "
        "is calibrated on all classes pooled.",
    )
    contest_size: Count | None = setting(
        None,
        "The largest number of images that the benchmark of detectors takes from each part of the test "
        "images. By default it takes all.",
    )
    contest_sets: Literal["all", "five"] = setting(
        "all",
        "The benchmark's evaluation sets: `all`, or `five` to leave out translation, scaling and the "
        "adversarial attacks.",
    )
    baselines: Literal["all", "fast"] = setting(
        "all", "The benchmark's baselines: `all`, or `fast` to leave out the two surprise adequacy scores."
    )
    detectors: References = setting(
        None, "[Your own detectors](extending.md) to add to the benchmark, as `file.py:name,...`."
    )
    evasion_size: Whole = setting(
        500,
        "The number of images for which to search for a misclassification that evades the "
        "detectors. 0 skips this search.",
    )
    evasion_budget: Count = setting(
        1000, "The number of geometric transformations that the evasion search tries on each image."
    )
    sensitivity_size: Count = setting(
        5000,
        "The number of noise images and of rotated images for each variant of the sensitivity analysis. It "
        "also takes 12 times as many training images, and twice as many test images.",
    )
    errors_size: Count = setting(
        2000,
        "The number of transformed images, for each transformation, on which the error model is trained. "
        "As many again are used to evaluate it.",
    )
    sweep: Place | None = setting(
        None,
        "The folder of the sweep that the notebook `variability` reads. The default is the "
        "bundled reference sweep.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.train is None) != (self.test is None):
            raise ValueError("Give both --train and --test, or neither.")
        require_grids(self, paper_rotation, bounded_rotation)
        return self


# How each preset departs from the defaults. "quick" is a small check that everything runs.
PRESETS: dict[str, Values] = {
    "paper": {},
    "quick": {
        "train_size": 3000,
        "test_size": 1000,
        "width": 128,
        "epochs": 3,
        "noise_size": 1000,
        "rotation_size": 1000,
        "bounded_size": 300,
        "attack_steps": 3,
        "search_size": 60,
        "search_budget": 30,
        "fine_tune_sources": 60,
        "fine_tune_steps": 10,
        "fine_tune_checks": 30,
        "contest_size": 100,
        "evasion_size": 20,
        "evasion_budget": 40,
        "sensitivity_size": 150,
        "errors_size": 100,
    },
}


def preset_settings(preset: str) -> Values:
    """Every setting of the study, as this preset has it."""
    require_choice("preset", preset, PRESETS)
    return {name: field.default for name, field in Settings.model_fields.items()} | PRESETS[preset]


def preset_sizes(preset: str) -> Values:
    """Only the settings in which presets differ, so that changing the preset keeps a folder's model and data."""
    return {name: value for name, value in preset_settings(preset).items() if name in PRESETS["quick"]}


def paper_rotation(settings: Any) -> Rotation:
    """The angles of the set "rotation", which is the paper's."""
    return Rotation(
        limit=settings.rotation_limit, step=settings.rotation_step, direction=settings.rotation_direction
    )


def bounded_rotation(settings: Any) -> Rotation:
    """The angles of the set "rotation_bounded", which are small enough to keep an image's class."""
    return Rotation(limit=settings.bounded_limit, step=settings.bounded_step)
