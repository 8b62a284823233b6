"""Opening a model by its name or object, importing only its own framework and running no untrusted code."""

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
# For each extra, its `Backend`, and the files and classes that this opens.
FRAMEWORKS = {
    "keras": ("keras:KerasBackend", {".keras", ".h5", ".hdf5", "keras.Model"}),
    "torch": ("torch:TorchBackend", {"torch.Module"}),
    "onnx": ("onnx:OnnxBackend", {".onnx"}),
    "tflite": ("tflite:TfliteBackend", {".tflite", ".lite"}),
    "hf": ("hub:HubBackend", {HUB_PREFIX}),
}
_TORCH_SUFFIXES = (".pt", ".pth", ".th", ".tar", ".ckpt", ".bin", ".pkl", ".pt2", ".ts", ".safetensors")
_WEIGHT_SUFFIXES = (*_TORCH_SUFFIXES, ".data", ".onnx_data", ".h5", ".keras")
_HELPERS: list[str] = []  # the modules that the last function imported from its own folder


def open_backend(source: Any, *, trust: bool) -> Backend:
    """`source` is whatever `Classifier` takes as its model."""
    if not isinstance(source, str | os.PathLike):
        kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(source).__mro__}
        return _opened(source, kinds, trust)
    name = os.fspath(source)
    path, function = _split_function(name)
    if name.startswith(HUB_PREFIX):
        model = _opened(absolute_name(name).removeprefix(HUB_PREFIX), {HUB_PREFIX}, trust)
    elif not path.exists():
        raise ValueError(f"The model file {path} does not exist.")
    elif function:
        model = open_backend(from_file(name, lambda found: found(), trust=trust), trust=trust)
    else:
        return _opened(path, {_kind_of_file(path)}, trust)
    model.reference = f"{path.absolute()}:{function}" if function else absolute_name(name)
    model.use_gpu()
    return model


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
        beside = path.parent.glob("*") if path.suffix in (".py", ".onnx") else ()
        weights = [other for other in beside if other.suffix in _WEIGHT_SUFFIXES]
        files += path.rglob("*") if path.is_dir() else [path, *weights]
    return files


def _split_function(name: str) -> tuple[Path, str | None]:
    file, colon, function = name.rpartition(":")
    is_function = colon and file.endswith(".py")
    return (Path(file).expanduser(), function) if is_function else (Path(name).expanduser(), None)


def _opened(source: Any, kinds: set[str], trust: bool) -> Backend:
    for extra, (model, opens) in FRAMEWORKS.items():
        if kinds & opens:
            with needing(extra):
                return pkgutil.resolve_name(f"neuroprofile.models.{model}")(source, trust=trust)
    if isinstance(source, Path):
        names = ".keras, .h5, .onnx or .tflite file, file.py:function, or hf:OWNER/NAME"
        raise ValueError(f"{source} is not a model that can be opened. Name a {names}.")
    takes = f"a keras.Model, a torch.nn.Module or the name of a model, not a {type(source).__name__}"
    raise ValueError(f"Classifier takes {takes}. Or give yours a trace method that returns a Trace.")


def _kind_of_file(path: Path) -> str:
    if path.suffix == ".py":
        raise ValueError(f"Name the function in {path} that returns the model, as in {path}:load.")
    if path.name == "saved_model.pb" or (path / "saved_model.pb").exists():
        raise ValueError(f"{path} is a SavedModel, with no layers to read. Save the Keras model as .keras.")
    if path.suffix.lower() in _TORCH_SUFFIXES and path.is_file():
        raise ValueError(_torch_advice(path))
    return ".keras" if (path / "model.weights.h5").exists() else path.suffix.lower()  # Keras's, unzipped


def _torch_advice(path: Path) -> str:
    """Which of PyTorch's kinds of file this is, told without unpickling it, and how to make it usable."""
    members = []
    with path.open("rb") as stream, suppress(zipfile.BadZipFile):
        start = stream.read(2**22)  # the pickle comes first, uncompressed, and names its classes
        members = [name.partition("/")[2] for name in zipfile.ZipFile(stream).namelist()]
    name, load = repr(path.name), "model = MyNetwork()  # as it was made for training\n    "
    if path.suffix == ".pt2" or "archive_format" in members:
        kind = "an exported program (.pt2), whose layers cannot be watched"
        load += f"model.load_state_dict(torch.export.load({name}).state_dict)"
    elif "constants.pkl" in members:
        kind = "a TorchScript file, whose layers cannot be watched"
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


def from_file(name: str, use: Callable[[Any], Any], *, trust: bool) -> Any:
    """What `use` makes of the thing that file.py:function names.

    The code runs in the file's folder and can import from there, since notebooks have a directory of their own.
    """
    path, function = _split_function(name)
    if not trust:
        raise ValueError(f"Opening {path}:{function} runs the code in that file. {ASK_TRUST}")
    file = path.absolute()
    module = types.ModuleType(f"neuroprofile_model_{uuid.uuid4().hex}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    while _HELPERS:  # which may have been edited since, or belong to another model
        sys.modules.pop(_HELPERS.pop(), None)
    sys.path.insert(0, str(file.parent))
    known = set(sys.modules)
    try:
        # Standard output may be a table on its way to a file.
        with chdir(file.parent), redirect_stdout(sys.stderr):
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
            if (found := vars(module).get(function or "")) is not None:
                return use(found)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        place = f" at line {lines[-1]}" if lines else ""
        raise ValueError(f"{path}:{function} failed{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(file.parent))
        for name in sys.modules.keys() - known:
            origin = str(getattr(sys.modules[name], "__file__", ""))
            if origin.startswith(str(file.parent / name.split(".")[0])):
                _HELPERS.append(name)
    raise ValueError(f"{path} has no function named {function!r}.")
