"""Telling PyTorch's kinds of file apart without unpickling them, which could run code."""

import zipfile
from pathlib import Path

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
