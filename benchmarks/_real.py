"""The public models and photographs under NEUROPROFILE_REAL. docs/contributing.md says where each comes from."""

import os
import runpy
from pathlib import Path
from typing import Any

from neuroprofile import Preprocess

IMAGENET: dict[str, Any] = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
PHOTOGRAPHS = Preprocess(**IMAGENET, resize=256, crop=224)
RESNET_8 = "tiny/benchmark/training/image_classification/trained_models"


def place(relative: str) -> Path:
    path = Path(os.environ.get("NEUROPROFILE_REAL", ""), relative).absolute()
    if not path.exists():
        raise SystemExit(
            f"{relative} is not in the folder that NEUROPROFILE_REAL names. See docs/contributing.md."
        )
    return path


def resnet_20() -> Any:
    import torch

    model = runpy.run_path(str(place("pytorch_resnet_cifar10/resnet.py")))["resnet20"]()
    stored = torch.load(place("pytorch_resnet_cifar10/pretrained_models/resnet20-12fca82f.th"), "cpu")[
        "state_dict"
    ]
    model.load_state_dict({name.removeprefix("module."): weight for name, weight in stored.items()})
    return model.eval()
