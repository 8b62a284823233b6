"""The names of a model: a path, "file.py:function", or "hf:" and a repository or a folder."""

from pathlib import Path

from neuroprofile.models.torch_files import TORCH_SUFFIXES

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
