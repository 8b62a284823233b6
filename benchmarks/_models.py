"""The networks of audit.py, which time their own forward passes. Run as a script, it fits the flowers' head."""

import atexit
import json
import os
import time
from pathlib import Path
from typing import Any

import _real
import torch

FOLDER = Path(os.environ["AUDITED_FOLDER"])
BACKBONE = "hf:timm/resnet18.a1_in1k"


def resnet_20() -> Any:
    return _timed(_real.resnet_20())


def flowers() -> Any:
    import timm

    model = timm.create_model("resnet18", num_classes=5)
    model.load_state_dict(torch.load(FOLDER / "flowers.pt"))
    return _timed(model)


def _timed(model: Any) -> Any:
    total = {"images": 0, "seconds": 0.0}

    def begin(_: Any, inputs: Any) -> None:
        total["images"] += len(inputs[0])
        total["seconds"] -= time.perf_counter()

    def end(*_: Any) -> None:
        total["seconds"] += time.perf_counter()

    atexit.register(lambda: (FOLDER / "passes.json").write_text(json.dumps(total)))
    model.register_forward_pre_hook(begin)
    model.register_forward_hook(end, always_call=True)
    return model


if __name__ == "__main__":
    from _subjects import pictures

    train = pictures("flower_photos/dataset/train", _real.PHOTOGRAPHS, lazy=True)[::3]
    net = _real.with_head_for(train.images, train.labels, _real.PHOTOGRAPHS)
    torch.save(net.model.state_dict(), FOLDER / "flowers.pt")
