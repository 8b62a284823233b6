"""Which framework opens which model."""

import os
import pkgutil
from typing import Any, NamedTuple

from neuroprofile.models.base import Model
from neuroprofile.models.from_code import built_by
from neuroprofile.models.names import HUB_PREFIX, split_function
from neuroprofile.models.torch_files import TORCH_SUFFIXES, why_not_opened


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
