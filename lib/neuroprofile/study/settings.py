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
    data: Literal["fashion-mnist", "digits"] = setting("fashion-mnist", "`fashion-mnist` or `digits`")
    data_dir: Place | None = setting(None, "A folder with Fashion-MNIST's files; also `NEUROPROFILE_DATA`")
    train_size: Count | None = setting(None, "Use a seeded sample of this many training images")
    network: Literal["cnn", "mlp"] = setting("cnn", "`cnn` (two convolutions) or `mlp` (256 dense neurons)")
    width: Count = setting(1024, "Neurons in the profile layer")
    activation: Literal["relu", "tanh"] = setting("relu", "`relu` or `tanh`, throughout")
    batch_norm: bool = setting(False, "Batch normalisation before the output layer")
    epochs: Count = setting(14, "Passes over the training images")
    batch_size: Count = setting(128, "Images in a step of training")
    learning_rate: Number = setting(2.5e-3, "Adam's starting rate, which decays along a cosine")
    network_cache: Place | None = setting(None, "A folder of trained networks to share between runs")

    # The paper's histograms
    c: Number = setting(1.0, "Bin width, in standard deviations")
    floor: Number = setting(1e-45, "The probability of an empty bin", le=1)
    normalization: Literal["class", "printed"] = setting("class", "Eq. 5: by the `class`, or as `printed`")
    spread: Literal["std", "printed", "robust"] = setting("std", "Eq. 2: `std`, as `printed`, or `robust`")
    binning: Literal["floor", "truncate"] = setting("floor", "Eq. 4: `floor` or `truncate`")
    constant_neurons: Literal["exact", "ignore"] = setting("exact", "Score them (`exact`), or `ignore` them")
    correct_only: bool = setting(True, "Only correct images make the histograms and the train and test sets")

    # The derived sets and their statistics
    border: Literal["fill", "reflect"] = setting("fill", "`fill` with the lowest pixel value, or `reflect`")
    noise_size: Count | None = setting(None, "Noise images. Without it, as many as there are training images")
    noise_kind: NoiseKind = setting("uniform", "`uniform`, `by_column`, `reseeded`, `gaussian` or `shuffled`")
    rotation_size: Count | None = setting(None, "Sources of the `rotation` set. Without it, all correct ones")
    rotation_step: Number = setting(10.0, "Degrees at a time", le=360)
    rotation_limit: Number = setting(350.0, "The largest turn", le=360)
    rotation_direction: Literal["ccw", "cw", "both"] = setting("ccw", "`ccw`, `cw` or `both`")
    bounded_size: Count = setting(10_000, "Source images of the `rotation_bounded` set")
    bounded_step: Number = setting(1.0, "Degrees at a time", le=180)
    bounded_limit: Number = setting(30.0, "Degrees either way", le=180)
    alpha: Number = setting(0.05, "The significance level, before correcting for the number of classes", le=1)

    # The search for failures, and fine-tuning
    changes: References = setting(None, "[Your own transformations](extending.md): `file.py:name,...`")
    max_attack: Number = setting(0.05, "FGSM's and PGD's bound, as a share of the pixel range", le=1)
    attack_steps: Count = setting(10, "Steps of PGD")
    search_size: Count = setting(2000, "Test images to search")
    search_budget: Count = setting(200, "Candidates of the combination")
    max_pixel_noise: Number = setting(0.2, "Pixel noise's root mean square, as a share of the range", le=1)
    approximate: bool = setting(False, "Use the [coarse-then-fine search](transformations.md#the-search)")
    fine_tune: bool = setting(True, "Run the fine-tuning experiment")
    fine_tune_sources: Count = setting(3000, "Training images to find failures of")
    fine_tune_steps: Count = setting(600, "Batches of 128")
    fine_tune_checks: Count = setting(1000, "Test images to search afterwards")

    # The benchmark of detectors, and the later stages
    split_seed: Whole = setting(0, "Splits the test images. Apart from `seed`, so that the parts stay put")
    min_class_size: Count = setting(100, "A class with fewer calibration images is pooled with all others")
    contest_size: Count | None = setting(None, "At most this many source images from each part")
    contest_sets: Literal["all", "five"] = setting("all", "`five` leaves out shifts, scaling and attacks")
    baselines: Literal["all", "fast"] = setting("all", "`fast` leaves out the two surprise scores")
    detectors: References = setting(None, "[Your own detectors](extending.md): `file.py:name,...`")
    evasion_size: Whole = setting(500, "Images to attack; 0 skips the search")
    evasion_budget: Count = setting(1000, "Geometric candidates for each")
    sensitivity_size: Count = setting(5000, "Noise images and rotations for each variant; more real ones")
    errors_size: Count = setting(2000, "Changed images of each family, to learn from and to be judged on")
    sweep: Place | None = setting(None, "The sweep that `variability` reads. Without it, the reference one")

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
