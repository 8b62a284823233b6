"""The public models and photographs under NEUROPROFILE_REAL. docs/contributing.md says where each comes from."""

import os
import runpy
from pathlib import Path
from typing import Any

from neuroprofile import Classifier, Preprocess

IMAGENET: dict[str, Any] = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
PHOTOGRAPHS = Preprocess(**IMAGENET, resize=256, crop=224)
RESNET_8 = "tiny/benchmark/training/image_classification/trained_models"
PACS = "Homework3-PACS/PACS"
DOMAINS = ("photo", "art_painting", "cartoon", "sketch")
SMALL_PHOTOGRAPHS = Preprocess(**IMAGENET, resize=112, crop=112)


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


def with_head_for(images: Any, labels: Any, preprocess: Preprocess) -> Classifier:
    """ImageNet's ResNet-18, with a new linear head that is fitted on these."""
    import torch
    from sklearn.linear_model import LogisticRegression

    backbone = Classifier("hf:timm/resnet18.a1_in1k", preprocess=preprocess)
    fitted = LogisticRegression(max_iter=1000).fit(backbone.trace(images).activations, labels)
    model = backbone.model
    model.reset_classifier(len(fitted.classes_))
    model.fc.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
    return Classifier(model, preprocess=preprocess, layers="auto")
