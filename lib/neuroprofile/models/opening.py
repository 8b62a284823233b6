"""Telling PyTorch's kinds of file apart without unpickling them, which could run code."""

import os
import pkgutil
import sys
import traceback
import types
import uuid
import zipfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from neuroprofile.models.base import Model

TORCH_SUFFIXES = (".pt", ".pth", ".th", ".tar", ".ckpt", ".bin", ".pkl", ".pt2", ".ts", ".safetensors")
_LOOK_AT = 2**22  # bytes; a pickle names its classes before the tensors' data


def why_not_opened(path: Path) -> str:
    members = _members(path)
    build = "    model = MyNetwork()  # as it was made for training\n"
    if path.suffix == ".pt2" or "archive_format" in members:
        kind = "an exported program (.pt2), whose layers cannot be watched"
        lines = f"{build}    model.load_state_dict(torch.export.load({path.name!r}).state_dict)"
    elif "constants.pkl" in members:
        kind = "a TorchScript file, whose layers cannot be watched"
        lines = f"{build}    model.load_state_dict(torch.jit.load({path.name!r}).state_dict())"
    elif path.suffix == ".safetensors":
        kind = "a state_dict: weights without the architecture"
        lines = f"{build}    from safetensors.torch import load_model\n    load_model(model, {path.name!r})"
    elif b"_forward_hooks" in _pickle_start(path, members):
        kind = "a pickled module, and unpickling runs code"
        lines = f"    model = torch.load({path.name!r}, weights_only=False)  # only if you trust its source"
    else:
        kind = "a state_dict or a checkpoint: weights without the architecture"
        lines = f"{build}    model.load_state_dict(torch.load({path.name!r}, weights_only=True))"
    return (
        f"{path} is {kind}. Put this in a file model.py beside it, and name the model as model.py:load, with "
        f"--trust-model (in Python, trust=True):\n\nimport torch\n\ndef load():\n{lines}\n    return model"
    )


def _members(path: Path) -> dict[str, str]:
    """By their names within the archive's one folder."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.partition("/")[2]: name for name in archive.namelist()}
    except zipfile.BadZipFile:
        return {}


def _pickle_start(path: Path, members: dict[str, str]) -> bytes:
    source = zipfile.Path(path, members["data.pkl"]) if "data.pkl" in members else path
    with source.open("rb") as stream:
        return stream.read(_LOOK_AT)


HUB_PREFIX = "hf:"
_WEIGHT_SUFFIXES = (*TORCH_SUFFIXES, ".data", ".onnx_data", ".h5", ".keras")


def split_function(name: str) -> tuple[Path, str | None]:
    file, colon, function = name.rpartition(":")
    return (Path(file), function) if colon and file.endswith(".py") else (Path(name), None)


def absolute_name(name: str, base: Path = Path()) -> str:
    """One that means the same in any working directory. A relative path counts from `base`."""
    path = (base / Path(name.removeprefix(HUB_PREFIX)).expanduser()).absolute()
    if not name.startswith(HUB_PREFIX):
        return str(path)
    return f"{HUB_PREFIX}{path}" if path.is_dir() else name


def model_file(name: str) -> Path | None:
    """None for a repository. A function or an ONNX file may read its weights from other files."""
    return None if name.startswith(HUB_PREFIX) else split_function(name)[0]


def model_files(*names: str | None) -> list[Path]:
    """All that these models may be read from: a folder's files, or a file and any weights beside it."""
    files: list[Path] = []
    for name in filter(None, names):
        path = model_file(name) or Path(name.removeprefix(HUB_PREFIX))
        beside = path.parent.glob("*") if path.suffix in (".py", ".onnx") else ()
        files += (
            path.rglob("*") if path.is_dir() else [path, *(p for p in beside if p.suffix in _WEIGHT_SUFFIXES)]
        )
    return files


def built_by(path: Path, function: str, *, trust: bool) -> Any:
    """The code runs in the file's folder and can import from there, since notebooks have a directory of their own."""
    if not path.is_file():
        raise ValueError(f"The model file {path} does not exist.")
    if not trust:
        raise ValueError(
            f"Opening {path}:{function} runs the code in that file. If you trust its source, pass --trust-model "
            "(in Python, trust=True)."
        )
    file = path.absolute()
    module = types.ModuleType(f"neuroprofile_model_{uuid.uuid4().hex}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    sys.path.insert(0, str(file.parent))
    try:
        # Standard output may be a table on its way to a file.
        with chdir(file.parent), redirect_stdout(sys.stderr):
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
            if callable(found := getattr(module, function, None)):
                return found()
    except (Exception, SystemExit) as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(file)
        ]
        place = f" at line {lines[-1]}" if lines else ""
        raise ValueError(f"{path}:{function} failed{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(file.parent))
    raise ValueError(f"{path} has no function named {function!r}. Name one that returns the model.")


class Framework(NamedTuple):
    """`model` names its `Model`, which opens the objects of `package` and the files with these suffixes."""

    model: str
    extra: str | None  # that installs what it needs
    package: str | None = None
    suffixes: tuple[str, ...] = ()


# The first also gets any file that none claims, and says what is wrong with it.
FRAMEWORKS = [
    Framework("keras.model:KerasModel", None, "keras", (".keras", ".h5", ".hdf5")),
    Framework("torch:TorchModel", "torch", "torch"),
    Framework("onnx:OnnxModel", "onnx", suffixes=(".onnx",)),
    Framework("tflite:TfliteModel", "tflite", suffixes=(".tflite", ".lite")),
]
_HUB = Framework("hub:HubModel", "hf")


def open_model(source: Any, *, trust: bool) -> Model:
    if not isinstance(source, str | os.PathLike):
        packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
        if not (fitting := [each for each in FRAMEWORKS if each.package in packages]):
            raise not_a_model(source)
        return _opened(fitting[0], source, trust)
    name = os.fspath(source)
    if name.startswith(HUB_PREFIX):
        return _opened(_HUB, name, trust)
    path, function = split_function(name)
    if function:
        model = open_model(built_by(path, function, trust=trust), trust=trust)
        model.reference = f"{path.absolute()}:{function}"
        model.use_gpu()
        return model
    if not path.exists():
        raise ValueError(f"The model file {path} does not exist.")
    if path.suffix == ".py":
        raise ValueError(f"Name the function in {path} that returns the model, as in {path}:load.")
    if path.suffix.lower() in TORCH_SUFFIXES:
        raise ValueError(why_not_opened(path))
    fitting = [each for each in FRAMEWORKS if path.suffix.lower() in each.suffixes] or FRAMEWORKS
    return _opened(fitting[0], path, trust)


def _opened(framework: Framework, source: Any, trust: bool) -> Model:
    try:
        return pkgutil.resolve_name(f"neuroprofile.models.{framework.model}")(source, trust=trust)
    except ModuleNotFoundError as error:
        if framework.extra is None:
            raise
        raise ValueError(
            f"This model needs {error.name}, which is not installed. Run: "
            f'pip install "neuroprofile[{framework.extra}]"'
        ) from error


def not_a_model(source: Any) -> ValueError:
    return ValueError(
        f"Classifier takes a keras.Model, a torch.nn.Module or the name of a model, not a {type(source).__name__}. "
        "For another framework, give your model a trace method that returns a neuroprofile.Trace."
    )
