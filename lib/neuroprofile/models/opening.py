"""Opening a model by its name or object, importing only its own framework and running no untrusted code."""

import inspect
import os
import pkgutil
import sys
import traceback
import types
import uuid
import zipfile
from collections.abc import Callable
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from neuroprofile.checks import needing
from neuroprofile.models.base import ASK_TRUST, Backend

HUB_PREFIX = "hf:"
_PAIR = "(model, tokenizer)"
# For each of the package's extras: its backend, and the suffixes or classes of the models that it opens.
FRAMEWORKS = {
    "keras": ("keras:KerasBackend", {".keras", ".h5", ".hdf5", "keras.Model"}),
    "torch": ("torch:TorchBackend", {"torch.Module"}),
    "onnx": ("onnx:OnnxBackend", {".onnx"}),
    "tflite": ("tflite:TfliteBackend", {".tflite", ".lite"}),
    "text": ("text:TextBackend", {"transformers.Pipeline", _PAIR}),
}
_OWN_BACKEND = "neuroprofile.models.own:OwnBackend"
_ARRAYS = {"numpy.ndarray", "torch.Tensor"}  # their `trace` is the sum of a diagonal
_TORCH_SUFFIXES = (".pt", ".pth", ".th", ".tar", ".ckpt", ".bin", ".pkl", ".pt2", ".ts", ".safetensors")
_WEIGHT_SUFFIXES = (*_TORCH_SUFFIXES, ".data", ".onnx_data", ".h5", ".keras")
_SIBLING_MODULES: list[str] = []  # those that the last "file.py:function" imported from its own folder


def open_backend(source: Any, *, trust: bool) -> Backend:
    """The backend for whatever `Classifier` takes as its model."""
    if not isinstance(source, str | os.PathLike):
        return _open_object(source, trust)
    name = os.fspath(source)
    if _is_in_the_hubs_form(Path(name).expanduser()):
        name = HUB_PREFIX + name
    path, function = _split_function(name)
    if name.startswith(HUB_PREFIX):
        backend = _open_from_hub(absolute_name(name).removeprefix(HUB_PREFIX), trust)
    elif not path.exists():
        raise ValueError(f"The model file {path} does not exist.")
    elif function:
        model = from_file(name, lambda load: load(), trust=trust)
        backend = open_backend(model, trust=trust)
    else:
        return _backend_for(path, {_format_of(path)}, trust)
    backend.reference = f"{path.absolute()}:{function}" if function else absolute_name(name)
    backend.use_gpu()
    return backend


def _open_object(source: Any, trust: bool) -> Backend:
    """The backend for a live model."""
    classes = _class_names(source)
    is_of_a_framework = any(classes & opens for _, opens in FRAMEWORKS.values())
    # A framework's model is asked through its class, since one of its layers could be named `trace`.
    trace = getattr(type(source) if is_of_a_framework else source, "trace", None)
    if callable(trace) and not classes & _ARRAYS:
        return pkgutil.resolve_name(_OWN_BACKEND)(source, trust=trust)
    if isinstance(source, tuple | list) and any("torch.Module" in _class_names(part) for part in source[:2]):
        return _backend_for(source, {_PAIR}, trust)
    if "torch.Module" in classes and _takes_tokens(source):
        raise ValueError(
            f"A {type(source).__name__} takes tokens, so it needs its tokenizer. Give the pair {_PAIR}."
        )
    return _backend_for(source, classes, trust)


def _takes_tokens(module: Any) -> bool:
    """Whether a PyTorch module's first argument has the name that transformers gives to token ids."""
    with suppress(ValueError):  # TorchScript has no signature
        return list(inspect.signature(module.forward).parameters)[:1] == ["input_ids"]
    return False


def _class_names(source: Any) -> set[str]:
    """Those of all its classes, such as "torch.Module". isinstance would need every framework imported."""
    return {f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in type(source).__mro__}


def _is_in_the_hubs_form(path: Path) -> bool:
    """Whether this is a folder as `save_pretrained` writes it. An unzipped Keras model has a config.json too."""
    return (path / "config.json").is_file() and not (path / "model.weights.h5").exists()


def _open_from_hub(place: str, trust: bool) -> Backend:
    try:
        with needing("hf"):
            open_from_hub = pkgutil.resolve_name("neuroprofile.models.hub:open_from_hub")
    except ValueError as error:  # what the model takes is not known yet
        raise ValueError(f'{error} (for a text model, "neuroprofile[text]" is enough)') from error
    return open_from_hub(place, trust=trust)


def absolute_name(name: str, base: Path = Path()) -> str:
    """A model's name that means the same in any working directory. A relative path counts from `base`."""
    path = (base / Path(name.removeprefix(HUB_PREFIX)).expanduser()).absolute()
    if not name.startswith(HUB_PREFIX):
        return str(path)
    return f"{HUB_PREFIX}{path}" if path.is_dir() else name


def model_file(name: str) -> Path | None:
    """The file in a model's name, or None for a repository. Its weights may lie in others."""
    return None if name.startswith(HUB_PREFIX) else _split_function(name)[0]


def model_files(*names: str | None) -> list[Path]:
    """All that these models may be read from: a folder's files, or a file and any weights beside it."""
    files: list[Path] = []
    for name in filter(None, names):
        path = model_file(name) or Path(name.removeprefix(HUB_PREFIX))
        if path.is_dir():
            files += path.rglob("*")
            continue
        files.append(path)
        if path.suffix in (".py", ".onnx"):
            files += [other for other in path.parent.glob("*") if other.suffix in _WEIGHT_SUFFIXES]
    return files


def from_file(name: str, use: Callable[[Any], Any], *, trust: bool) -> Any:
    """Run the file of "file.py:function", and return what `use` makes of the object with that name.

    Both run in the file's folder and can import from there, since notebooks have a working directory of their own.
    """
    path, function = _split_function(name)
    if not trust:
        raise ValueError(f"Opening {path}:{function} runs the code in that file. {ASK_TRUST}")
    file = path.absolute()
    module = types.ModuleType(f"neuroprofile_model_{uuid.uuid4().hex}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    while _SIBLING_MODULES:  # they may have been edited since, or belong to another model
        sys.modules.pop(_SIBLING_MODULES.pop(), None)
    imported_before = set(sys.modules)
    sys.path.insert(0, str(file.parent))
    try:
        # Standard output may be a table on its way to a file.
        with chdir(file.parent), redirect_stdout(sys.stderr):
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
            found = vars(module).get(function or "")
            if found is not None:
                return use(found)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        where = f" at line {lines[-1]}" if lines else ""
        raise ValueError(f"{path}:{function} failed{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(file.parent))
        for imported in sys.modules.keys() - imported_before:
            origin = str(getattr(sys.modules[imported], "__file__", ""))
            top_package = imported.partition(".")[0]
            if origin.startswith(str(file.parent / top_package)):
                _SIBLING_MODULES.append(imported)
    raise ValueError(f"{path} has no function named {function!r}.")


def _split_function(name: str) -> tuple[Path, str | None]:
    """The file and the function in "file.py:function". Any other name is a path, with no function."""
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        return Path(file).expanduser(), function
    return Path(name).expanduser(), None


def _backend_for(source: Any, keys: set[str], trust: bool) -> Backend:
    """Open `source` with the first of `FRAMEWORKS` that lists one of these suffixes or classes."""
    for extra, (backend, opens) in FRAMEWORKS.items():
        if keys & opens:
            with needing(extra):
                return pkgutil.resolve_name(f"neuroprofile.models.{backend}")(source, trust=trust)
    if isinstance(source, Path):
        raise ValueError(
            f"{source} is not a model that can be opened. "
            "Name a .keras, .h5, .onnx or .tflite file, file.py:function, a Hugging Face folder, or hf:OWNER/NAME."
        )
    raise ValueError(
        f"A {type(source).__name__} is not a model that can be opened. Give a keras.Model, a torch.nn.Module, a "
        f"text-classification pipeline, a pair {_PAIR}, the name of a model, or an object with a trace method "
        "that returns a Trace."
    )


def _format_of(path: Path) -> str:
    """The suffix by which a file or folder is opened. Common formats that we cannot read are refused, with advice."""
    if path.suffix == ".py":
        raise ValueError(f"Name the function in {path} that returns the model, as in {path}:load.")
    if path.name == "saved_model.pb" or (path / "saved_model.pb").exists():
        raise ValueError(
            f"{path} is a SavedModel, whose activations cannot be read. Save the Keras model as .keras."
        )
    if path.suffix.lower() in _TORCH_SUFFIXES and path.is_file():
        raise ValueError(_torch_advice(path))
    is_unzipped_keras = (path / "model.weights.h5").exists()
    return ".keras" if is_unzipped_keras else path.suffix.lower()


def _torch_advice(path: Path) -> str:
    """Which of PyTorch's kinds of file this is, told without unpickling it, and how to make it usable."""
    members = []
    with path.open("rb") as stream, suppress(zipfile.BadZipFile):
        start = stream.read(2**22)  # the pickle comes first, uncompressed, and names its classes
        members = [name.partition("/")[2] for name in zipfile.ZipFile(stream).namelist()]
    name = repr(path.name)
    load = "model = MyNetwork()  # as it was made for training\n    "
    if path.suffix == ".pt2" or "archive_format" in members:
        kind = "an exported program (.pt2), whose activations cannot be read"
        load += f"model.load_state_dict(torch.export.load({name}).state_dict)"
    elif "constants.pkl" in members:
        kind = "a TorchScript file, whose activations cannot be read"
        load += f"model.load_state_dict(torch.jit.load({name}).state_dict())"
    elif path.suffix == ".safetensors":
        kind = "a state_dict: weights without the architecture"
        load += f"from safetensors.torch import load_model\n    load_model(model, {name})"
    elif b"_forward_hooks" in start:
        kind = "a pickled module, and unpickling runs code"
        load = f"model = torch.load({name}, weights_only=False)  # only if you trust its source"
    else:
        kind = "a state_dict or a checkpoint: weights without the architecture"
        load += f"model.load_state_dict(torch.load({name}, weights_only=True))"
    return (
        f"{path} is {kind}. Put this in a file model.py beside it, and name the model as model.py:load, with "
        f"--trust-model (in Python, trust=True):\n\nimport torch\n\ndef load():\n    {load}\n    return model"
    )
