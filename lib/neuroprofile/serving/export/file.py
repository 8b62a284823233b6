"""Writing an ONNX model once it has passed a check, with large weights in a file of their own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import set_external_data

from neuroprofile.storage.files import scratch_folder, writing, written_whole

_MOST_BYTES_INSIDE = 2 * 10**9  # of weights, since protobuf cannot write a message of 2 GiB
_FEWEST_BYTES_OUTSIDE = 1024  # as in onnx.save: shape inference reads small tensors, and only from the graph

Check = Callable[[Path | bytes], None]


def write_checked(model: Any, path: Path, check: Check) -> None:
    """Write `model` to a file or a pipe, unless `check` raises. It is given the model's bytes or a scratch file."""
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MOST_BYTES_INSIDE:
        _write_with_external_weights(model, path, check)
        return
    content = model.SerializeToString()
    onnx.checker.check_model(content)
    check(content)
    with written_whole(path) as scratch:
        scratch.write_bytes(content)


def _write_with_external_weights(model: Any, path: Path, check: Check) -> None:
    """Not by onnx.save, which refuses if the working folder holds a file with the name of the weights' file."""
    target = path.resolve()
    weights = target.with_name(f"{target.name}.data")
    if weights.is_symlink() or any(file.exists() and not file.is_file() for file in (path, weights)):
        raise ValueError(
            f"Weights over 2 GB go into a second file, so {path} and {weights} must be regular files. "
            "Choose another file."
        )
    with writing(path), scratch_folder(target.parent) as folder:
        with (folder / weights.name).open("wb") as stream:
            for tensor in model.graph.initializer:
                if len(tensor.raw_data) >= _FEWEST_BYTES_OUTSIDE:
                    offset = stream.tell()
                    length = stream.write(tensor.raw_data)
                    set_external_data(tensor, weights.name, offset, length)
                    tensor.ClearField("raw_data")
        scratch = folder / target.name
        scratch.write_bytes(model.SerializeToString())
        onnx.checker.check_model(scratch)
        check(scratch)

        # If the process were killed between the two renames, an old graph would run with the new weights.
        target.unlink(missing_ok=True)
        (folder / weights.name).replace(weights)
        scratch.replace(target)
