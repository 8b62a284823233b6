"""Opening a saved Keras model, and saying why when that cannot be done."""

import json
import logging
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from neuroprofile.files import PathLike
from neuroprofile.models.keras.backend import keras

_RESAVE = "save it with model.save('model.keras')"


def load_model(path: PathLike, *, trust: bool) -> keras.Model:
    path = Path(path)
    config, saved_by = _read_config(path)
    # The loss and the metrics are never loaded.
    parts = list(_objects(config | {"compile_config": None}))
    if not trust and any(part["class_name"] in ("Lambda", "__lambda__") for part in parts):
        raise ValueError(
            f"{path} holds a Lambda layer, and loading it runs code from the file. If you trust its source, "
            "pass --trust-model (in Python, trust=True)."
        )
    # Keras warns that a model saved for inference has no metrics, which does not concern us.
    absl = logging.getLogger("absl")
    level = absl.level
    absl.setLevel(logging.ERROR)
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=not trust)
    except Exception as error:  # Keras raises many kinds for a file that it cannot rebuild
        raise ValueError(_why_unreadable(path, config, parts, saved_by, error)) from error
    finally:
        absl.setLevel(level)


def _read_config(path: Path) -> tuple[dict[str, Any], str]:
    """The architecture stored in the file, and the version of Keras that saved it."""
    if path.name == "saved_model.pb" or (path / "saved_model.pb").exists():
        raise ValueError(
            f"{path} is a TensorFlow SavedModel, which has no layers to read. Rebuild the Keras model and {_RESAVE}."
        )
    try:
        if path.is_dir():
            return json.loads((path / "config.json").read_bytes()), "unknown"
        if path.suffix == ".keras" and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if damaged := archive.testzip():  # Keras would load some such weights as they are
                    raise ValueError(f"its part {damaged} fails its checksum")
                saved_by = json.loads(archive.read("metadata.json")).get("keras_version", "unknown")
                return json.loads(archive.read("config.json")), saved_by
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as stored:
                if "model_config" not in stored.attrs:
                    raise _WeightsOnly
                if path.suffix not in (".h5", ".hdf5"):
                    raise _Misnamed
                return json.loads(stored.attrs["model_config"]), str(
                    stored.attrs.get("keras_version", "unknown")
                )
    except _WeightsOnly:
        raise ValueError(
            f"{path} holds weights only, without the architecture. Build the model, load the weights and {_RESAVE}."
        ) from None
    except _Misnamed:
        raise ValueError(
            f"{path} is an HDF5 model, which Keras opens only under a name ending in .h5."
        ) from None
    except (OSError, KeyError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or is not a saved Keras model: {error}") from error
    raise ValueError(
        f"{path} is not a Keras model in a .keras or .h5 file, or is cut short. The other models that can be "
        "named are an .onnx or .tflite file, file.py:function and hf:OWNER/NAME."
    )


class _WeightsOnly(Exception):
    pass


class _Misnamed(Exception):
    pass


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    children = config.values() if isinstance(config, dict) else config if isinstance(config, list) else ()
    for child in children:
        yield from _objects(child)


def _why_unreadable(
    path: Path, config: dict[str, Any], parts: list[dict[str, Any]], saved_by: str, error: Exception
) -> str:
    as_object = (
        "Create the model in Python and pass the object to neuroprofile.Classifier, or name a function that "
        "returns it, as file.py:function"
    )
    if config.get("class_name") not in ("Sequential", "Functional", "Model"):
        return (
            f"{path} is a subclassed model ({config.get('class_name')}): the file holds its weights but not its "
            f"code. {as_object}."
        )
    activations = (part["config"].get("activation") for part in parts if isinstance(part.get("config"), dict))
    names = {each["config"] if isinstance(each, dict) else each for each in activations if _is_function(each)}
    if unknown := sorted(name for name in names if not hasattr(keras.activations, name)):
        return (
            f"{path} has {', '.join(unknown)} as an activation: a function from outside Keras, such as those of "
            "tf.nn, which Keras saves but cannot load. Give the activation by its Keras name, as in "
            'activation="softmax", and save the model again.'
        )
    own = sorted(
        {
            p["class_name"]
            for p in parts
            if not str(p.get("module") or "keras").startswith(("keras", "builtins"))
        }
    )
    if own:
        return f"{path} uses classes whose code is not in the file: {', '.join(own)}. {as_object}."
    cause = " ".join(str(error).split())
    if saved_by == keras.__version__ or isinstance(error, OSError):
        return f"{path} is damaged or incomplete. Copy or save it again. Keras said: {cause[-300:]}"
    return (
        f"Keras {keras.__version__} cannot read {path}, which was saved by Keras {saved_by}. Save the weights where "
        f"it loads, rebuild the model here and {_RESAVE}. Keras said: {cause[-300:]}"
    )


def _is_function(stored: Any) -> bool:
    return isinstance(stored, str) or (isinstance(stored, dict) and stored.get("class_name") == "function")
