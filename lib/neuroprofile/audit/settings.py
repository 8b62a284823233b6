"""The settings of an audit, and those that the study shares with it.

Each is a field of a pydantic model, whose type also parses the text of a flag. The flags' help and docs/settings.md
are made from the descriptions.
"""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from neuroprofile.changes.kinds import built_in_names, kind_named
from neuroprofile.data.class_names import read_names
from neuroprofile.data.labels import distinct_names
from neuroprofile.models.opening import absolute_name
from neuroprofile.models.preprocessor import default_preprocessor, why_inapplicable
from neuroprofile.storage.bundled import parameters

Values = dict[str, Any]  # settings by name
# The settings that make up a `Preprocess`.
PREPROCESSING = ("input_scale", "mean", "std", "bgr", "resize", "crop", "interpolation", "bits")


def _numeric(value: Any) -> Any:
    """Parse text as a number, which may be a fraction such as 1/255. Other text is left for pydantic to refuse."""
    if isinstance(value, bool):
        return str(value)  # pydantic would take True for 1
    if not isinstance(value, str):
        return value
    numerator, _, denominator = value.partition("/")
    try:
        if denominator:
            return float(Fraction(numerator) / Fraction(denominator))
        return int(value) if value.isdecimal() else float(value)
    except (ValueError, ZeroDivisionError, OverflowError):
        return value


def _class_names(value: Any) -> list[str]:
    """Class names from a list, text with commas, a mapping between numbers and names, or a file of one of those."""
    # Unlike `Path.is_file`, `os.path.isfile` takes text that is too long to be a path.
    names_a_file = isinstance(value, str) and ("," not in value or os.path.isfile(value))  # noqa: PTH113
    if names_a_file or isinstance(value, Path):
        path = Path(value).expanduser()
        if not path.is_file():
            raise ValueError("is neither an existing file nor a list of names separated by commas")
        value = read_names(path)
    if isinstance(value, Mapping):
        value = _in_output_order(value.get("id2label", value))  # a Hugging Face config.json has them there
    names = separated(value)
    if not isinstance(value, str):
        names = distinct_names(names)
    if len(names) < 2 or len(set(names)) < len(names) or "" in names:
        raise ValueError("should be two or more different names, separated by commas")
    return names


def _in_output_order(names: Mapping[Any, Any]) -> list[str]:
    """The names in a mapping from numbers to names, from names to numbers, or from WordNet synsets to names."""
    if all(re.fullmatch(r"n\d{8}", str(key)) for key in names):
        return [f"{synset} {name}" for synset, name in sorted(names.items())]
    keys_are_numbers = all(str(key).isdecimal() for key in names)
    values_are_numbers = all(isinstance(value, int) for value in names.values())
    if values_are_numbers or not keys_are_numbers:
        names = {str(number): name for name, number in names.items()}
    by_number = {int(number): name for number, name in names.items() if str(number).isdecimal()}
    numbers = sorted(by_number)
    if numbers not in (list(range(len(names))), list(range(1, len(names) + 1))):
        raise ValueError("should number the classes from 0 or 1, without a gap")
    # Keras gives a synset and a name for each number.
    return [" ".join(map(str, np.ravel(by_number[number]))) for number in numbers]


def separated(value: Any) -> list[str]:
    """The texts in a list, or between commas."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    parts = value if is_collection else str(value).split(",")
    return [str(part).strip() for part in parts]


def _families(value: Any) -> list[str]:
    """Families of transformations: ours in their usual order, and then the user's, each as file.py:function."""
    names = separated(value)
    if names in ([], ["none"], ["None"]):
        return []
    if names == ["auto"]:
        return names
    built_in = built_in_names()
    if not all(name in built_in or ".py:" in name for name in names):
        raise ValueError(f"should be auto, none, or some of {', '.join(built_in)} and file.py:function")
    ours = [name for name in built_in if name in names]
    return ours + [absolute_name(name) for name in names if ".py:" in name]


def _sizes(value: Any) -> Any:
    sizes = _items(value)
    if len(sizes) not in (2, 3):
        raise ValueError("should be HEIGHT,WIDTH or HEIGHT,WIDTH,CHANNELS")
    return sizes


def _items(value: Any) -> Any:
    """The items of a list, or of text such as 224,224 or 224x224."""
    return value if isinstance(value, list | tuple) else str(value).replace("x", ",").split(",")


# The types of settings. A `BeforeValidator` parses a value before pydantic checks it.
Number = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_numeric)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_numeric)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_numeric)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(str)]
# Absolute, since notebooks run in another directory.
Place = Annotated[Text, AfterValidator(lambda text: str(Path(text).expanduser().absolute()))]
ModelName = Annotated[Text, AfterValidator(absolute_name)]
Numbers = Annotated[list[Annotated[float, BeforeValidator(_numeric)]], BeforeValidator(_items)]
Sides = Annotated[list[Count], BeforeValidator(_items)]
Words = Annotated[list[Text], BeforeValidator(separated)]
Names = Annotated[list[str], BeforeValidator(_class_names)]
Sizes = Annotated[list[Count], BeforeValidator(_sizes)]
Families = Annotated[list[str], BeforeValidator(_families)]
Kind = Literal["images", "text", "rows"]
Border = Literal["auto", "fill", "reflect"]
InputCheck = Literal["preprocessing", "classes", "chance", "sigmoids", "pixels", "repeats"]
InputChecks = Annotated[list[InputCheck], BeforeValidator(separated)]
Gates = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def setting(default: Any, meaning: str, **limits: Any) -> Any:
    """A field. `meaning` is Markdown, and `limits` are pydantic's, such as `le` for the greatest value."""
    return Field(default, description=meaning, **limits)


class SharedSettings(BaseModel):
    """The settings that an audit and the study both take."""

    seed: Whole = setting(0, "The random seed. Each random step derives its own seed from this one.")
    classes: Names | None = setting(
        None, "The class names, in the order of the model's outputs. Give `A,B,...` or a file of names."
    )
    label_column: Text | None = setting(
        None,
        "The column that holds the labels, if the inputs are a table or a [list of image "
        "files](image-files.md#listings).",
    )
    label_offset: int | None = setting(
        None, "A number to add to each label. Use 1 if the model's output 0 is a background class."
    )
    despite: InputChecks | None = setting(
        None,
        "Continue even if these [input checks](audit.md#what-stops-it) fail: `preprocessing`, `classes`, "
        "`chance`, `sigmoids` or `pixels`. `repeats` keeps duplicates in the test set.",
    )
    image_shape: Sizes | None = setting(
        None,
        "The image shape, as `H,W` or `H,W,C`. It is needed if the images are stored as "
        "flattened rows, or differ in size.",
    )
    train: Place | None = setting(
        None,
        "The labelled training set: [images](image-files.md), [texts](text.md) or [tabular data](tables.md).",
    )
    test: Place | None = setting(None, "The labelled test set. The model must not have been trained on it.")
    test_size: Count | None = setting(
        None, "Use a random sample of this many test inputs. By default all are used."
    )
    model: ModelName | None = setting(
        None,
        "[Your model](your-own-model.md): a model file, `file.py:function`, or `hf:NAME` "
        "for a Hugging Face model.",
    )
    input_scale: Number | None = setting(
        None,
        "The factor by which an image's pixels or a row's features are multiplied before the model sees them, "
        "such as `1/255`. The default is 1, but a network that the study trains gets 1 over the largest pixel value.",
    )
    mean: Numbers | None = setting(
        None,
        "The mean that is subtracted from the scaled pixels or features for your model. Give one number, `R,G,B` "
        "for images, or one number for each feature of a row.",
    )
    std: Numbers | None = setting(
        None,
        "The standard deviation by which the pixels or features are then divided. Give one number, `R,G,B` "
        "for images, or one number for each feature of a row.",
    )
    bgr: bool | None = setting(
        None,
        "Give your model the colour channels in BGR order. `mean` and `std` must then be in BGR order too.",
    )
    resize: Sides | None = setting(
        None, "Resize each image so that its shorter side has `N` pixels, or to exactly `H,W`."
    )
    crop: Sides | None = setting(
        None, "After resizing, take a centre crop of `N` by `N` pixels, or of `H,W`."
    )
    interpolation: Text | None = setting(
        None,
        "The [interpolation method](image-files.md#resizing) for resizing: `bilinear` (the default), "
        "`bicubic`, `nearest`, `lanczos`, `box`, `hamming` or `keras`.",
    )
    bits: Count | None = setting(
        None, "The bit depth that [16-bit image files](image-files.md#depth) really use, such as 12.", le=16
    )
    layer: Text | None = setting(
        None,
        "The layer whose activations are analysed. The default is the penultimate layer, "
        "which feeds the output layer.",
    )
    layers: Words = setting(
        ["auto"],
        "[Earlier layers](models.md#layers) for the monitor and the error model to read as well: `auto`, "
        "`none` or `A,B,...`.",
    )
    max_rotation: Number = setting(30.0, "The largest rotation, in degrees in either direction.", le=180)
    max_shift: Number | None = setting(
        None,
        "The largest translation along each axis, in pixels. The default is 3 pixels for every 28 pixels "
        "of the image's side.",
    )
    min_scale: Number = setting(0.8, "The smallest scaling factor.", le=1)
    max_scale: Number = setting(1.2, "The largest scaling factor.")
    max_blur: Number | None = setting(
        None,
        "The largest standard deviation of Gaussian blur, in pixels. The default is a fifth of the square "
        "root of the image's shorter side.",
    )
    max_noise: Number = setting(
        0.1, "The largest standard deviation of Gaussian noise, as a fraction of the pixel range.", le=1
    )
    max_brightness: Number = setting(
        0.6, "The largest fraction by which the brightness is raised or lowered.", le=1
    )
    max_contrast: Number = setting(
        0.7, "The largest fraction by which the contrast is raised or lowered.", le=1
    )
    max_jpeg: Number | None = setting(
        None,
        "The strongest JPEG compression, as 100 minus the quality. The default is 80, or 90 for images "
        "larger than 64 x 64.",
        le=99,
    )
    max_occlusion: Number = setting(
        0.4, "The largest side of the occluding grey square, as a fraction of the image's shorter side.", le=1
    )
    views: Whole = setting(
        1,
        "The largest number of test-time augmentations that the [error model](errors.md) may use. Each "
        "costs one more forward pass for every input.",
        le=4,
    )

    @model_validator(mode="after")
    def _usable(self) -> Self:
        """Refuse values that are valid alone but not together, by building what they describe."""
        preprocess_under(vars(self), default_preprocessor()())
        kind_named().check_settings(self)
        return self


class AuditSettings(SharedSettings):
    """The settings of `Audit.run` and of `neuroprofile audit`."""

    kind: Kind | None = setting(
        None,
        "The kind of input: `images`, `text` or `rows` (tabular data). By default it is inferred from the "
        "model and the test set.",
    )
    text_column: Text | None = setting(
        None, "The column that holds the [texts](text.md#files), if the inputs are a table."
    )
    feature_columns: Words | None = setting(
        None,
        "The columns that hold the [features](tables.md#files) of tabular data, in the "
        "order that the model expects.",
    )
    unfamiliar: Place | None = setting(
        None,
        "Out-of-distribution (OOD) inputs, which belong to none of the model's classes. The audit measures "
        "how well they are detected.",
    )
    against: Place | None = setting(
        None,
        "The folder of an earlier audit on the same test set. The two models are compared "
        "prediction by prediction.",
    )
    require: Gates = setting(
        [],
        "[Gates](audit.md#gates), which are conditions on the results, such as `'accuracy>=0.9'`. The "
        "command exits with status 1 if any gate fails.",
    )
    changes: Families = setting(
        ["auto"],
        "The transformations to test, such as `rotation,blur`. `auto` uses the built-in ones, `none` uses "
        "none, and `file.py:function` adds [your own](audit.md#changes-of-your-own).",
    )
    by: Words | None = setting(
        None,
        "Columns of the test set by which to break the results down. Each value of a "
        "column is a [slice](slices.md).",
    )
    group: Text | None = setting(
        None,
        "A column that identifies [groups](slices.md#groups) of dependent inputs, such as a patient ID. A "
        "group stays on one side of every split, and confidence intervals allow for it.",
    )
    border: Border = setting(
        "auto",
        "How to fill the border that a rotation, translation or scaling exposes. `fill` uses the lowest pixel "
        "value, and `reflect` mirrors the image. `auto` continues a plain background, and otherwise reflects.",
    )
    train_size: Count | None = setting(
        None, "The number of training inputs to use, drawn evenly from the classes."
    )
    unfamiliar_size: Count | None = setting(None, "The number of out-of-distribution inputs to use.")
    copies: Count | None = setting(
        None, "The number of transformed inputs on which accuracy is measured, for each transformation."
    )
    errors_size: Count | None = setting(
        None, "The number of transformed inputs on which the error model is trained, for each transformation."
    )
    search_size: Count | None = setting(
        None,
        "The number of test inputs for which to search for the weakest transformation that "
        "causes a misclassification.",
    )
    approximate: bool | None = setting(
        None,
        "Use the faster coarse-to-fine search, which can miss failures. By default it is used for images "
        "larger than 64 x 64.",
    )


def require_known(name: str, known: Collection[str]) -> None:
    """Refuse the name of a setting that does not exist, and suggest the closest one."""
    if name not in known:
        close = difflib.get_close_matches(str(name), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The settings are: {', '.join(known)}."
        raise ValueError(f"There is no setting named {name!r}. {hint}")


def changed(settings: Values, changes: Mapping[str, Any], model: type[BaseModel]) -> Values:
    """Every setting of `model`, parsed and checked: from `changes`, or else from `settings`, or else its default.

    None, or the word none, clears a setting that is optional.
    """
    given = dict(settings)
    for name, value in changes.items():
        require_known(name, model.model_fields)
        cleared = model.model_fields[name].default is None and str(value) in ("none", "None")
        given[name] = None if cleared else value
    try:
        return model(**given).model_dump()
    except ValidationError as errors:
        error = errors.errors()[0]
        cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
        if not error["loc"]:  # a conflict between settings
            raise ValueError(cause) from None
        name = str(error["loc"][0])
        raise ValueError(f"{name} cannot be {given.get(name)!r}: it {cause}.") from None


def layers_of(settings: Any) -> str | list[str]:
    """The setting `layers`, as `Classifier` takes it."""
    if settings.layers == ["auto"]:
        return "auto"
    if settings.layers in (["none"], ["None"]):
        return []
    return settings.layers


def preprocess_under(settings: Mapping[str, Any], usual: Any) -> Any:
    """The `Preprocessor` `usual`, with each field replaced that `settings` give a value for."""
    given = {name.removeprefix("input_"): settings.get(name) for name in PREPROCESSING}
    given = {field: value for field, value in given.items() if value is not None}
    if unknown := given.keys() - vars(usual).keys():
        raise ValueError(why_inapplicable(min(unknown)))
    return replace(usual, **given)


def require_parameters(name: str, namespace: Mapping[str, Any], also: Iterable[str] = ()) -> None:
    """Refuse a `papermill -p` that the notebook `name` does not take, of which papermill only warns.

    A notebook takes the names in its parameters cell, and those in `also`. `namespace` is its `globals()`, in which
    IPython keeps the source of each executed cell under `In`.
    """
    injected = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    if not injected:
        return
    known = dict.fromkeys(["trust_model", *parameters(name), *also])
    for given in re.findall(r"(?m)^(\w+) = ", injected[-1]):
        require_known(given, known)
