"""Loading a Keras file safely, and explaining why one cannot be loaded.

The `keras` module is passed in, since only `models.keras` may import it.
"""

import json
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py

from neuroprofile.models.base import ASK_TRUST, on_one_line

Config = dict[str, Any]  # Keras's description of a model, a layer or another object, with its "class_name"

_RESAVE = "save it with model.save('model.keras')"
_AS_OBJECT = "In Python, pass the object itself. Or name a function that returns it, as file.py:function."


def load_model(keras: Any, path: Path, *, trust: bool) -> Any:
    """The model in a .keras file, in the unzipped folder of one, or in an HDF5 file."""
    try:
        config, saved_by = _stored_config(path)
    except Exception as error:  # zip, zlib, JSON and HDF5 each have their own
        raise ValueError(f"{path} is damaged, truncated, or not a Keras model: {error}") from error
    if config is None:
        raise ValueError(f"{path} holds weights only. Build the model, load the weights and {_RESAVE}.")
    objects = list(
        _objects_in(config | {"compile_config": None})
    )  # the loss and the metrics are never loaded
    if not trust and any(each["class_name"] in ("Lambda", "__lambda__") for each in objects):
        raise ValueError(f"{path} holds a Lambda layer, and loading it runs code from the file. {ASK_TRUST}")
    try:
        with TemporaryDirectory() as scratch:
            source = path
            if path.suffix != ".keras" and str(saved_by).startswith("2."):
                for each in objects:
                    _convert_from_keras_2(each)
                source = shutil.copyfile(path, Path(scratch, "model.h5"))
                with h5py.File(source, "r+") as stored:
                    stored.attrs["model_config"] = json.dumps(config)
            return keras.saving.load_model(source, compile=False, safe_mode=not trust)
    except Exception as error:  # Keras raises many kinds for a file that it cannot rebuild
        raise ValueError(f"{path} {_why_unreadable(keras, objects, saved_by, error)}") from error


def _stored_config(path: Path) -> tuple[Config | None, str]:
    """The architecture, if the file has one, and the version of Keras that saved it."""
    if path.is_dir():
        return dict(json.loads((path / "config.json").read_bytes())), "unknown"
    if path.suffix != ".keras":
        with h5py.File(path, "r") as stored:
            return json.loads(stored.attrs.get("model_config", "null")), stored.attrs.get("keras_version")
    if h5py.is_hdf5(path) and not zipfile.is_zipfile(path):
        raise ValueError("Keras opens an HDF5 model only under a name ending in .h5.")
    with zipfile.ZipFile(path) as archive:
        if damaged := archive.testzip():  # Keras would load some such weights as they are
            raise ValueError(f"its part {damaged} fails its checksum")
        saved_by = json.loads(archive.read("metadata.json")).get("keras_version", "unknown")
        return dict(json.loads(archive.read("config.json"))), saved_by


def _objects_in(value: Any) -> Iterator[Config]:
    """Every object within a config, each before those that it contains."""
    if isinstance(value, dict):
        if "class_name" in value:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from _objects_in(child)


def _convert_from_keras_2(described: Config) -> None:
    """Edit an object's config in place, where Keras 3 cannot read what Keras 2 wrote."""
    kind = described["class_name"]
    options = described.get("config")
    if not options:
        return
    if kind in ("DepthwiseConv2D", "SeparableConv2D", "Conv2DTranspose") and options.get("groups") == 1:
        del options["groups"]
    if kind in ("Functional", "Model"):
        for key in ("input_layers", "output_layers"):
            if isinstance(options[key], list) and len(options[key]) == 1:
                options[key] = options[key][0]


def _why_unreadable(keras: Any, objects: list[Config], saved_by: str, error: Exception) -> str:
    """The rest of a sentence about a file: the likeliest cause, and its remedy. The first object is the model."""
    if objects and objects[0]["class_name"] not in ("Sequential", "Functional", "Model"):
        kind = objects[0]["class_name"]
        return f"is a subclassed model ({kind}): the file holds its weights but not its code. {_AS_OBJECT}"
    custom_classes = set()
    for each in objects:
        options = each.get("config")
        activation = options.get("activation") if isinstance(options, dict) else None
        if isinstance(activation, dict):
            activation = activation.get("config")
        if isinstance(activation, str) and not hasattr(keras.activations, activation):
            return (
                f"has {activation} as an activation. Keras cannot load a function from outside, such as those of "
                'tf.nn. Give the activation by its Keras name, as in activation="softmax", and save the model again.'
            )
        if not str(each.get("module") or "keras").startswith(("keras", "builtins")):
            custom_classes.add(each["class_name"])
    if custom_classes:
        return (
            f"uses classes whose code is not in the file: {', '.join(sorted(custom_classes))}. {_AS_OBJECT}"
        )
    said = f"Keras {keras.__version__} said: {on_one_line(error)[-300:]}"
    if "Unknown layer" in said:
        return f"has a layer or an operation that Keras cannot rebuild from HDF5: {_RESAVE}. {said}"
    if saved_by == keras.__version__ or isinstance(error, OSError):
        return f"is damaged or incomplete. Copy or save it again. {said}"
    return f"was saved by Keras {saved_by}. Save its weights there, rebuild it here and {_RESAVE}. {said}"
