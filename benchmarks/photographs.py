"""Tracing a folder of JPEG files with ResNet-18: time beside torchvision's loader, and memory at ten times as many."""

import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from _common import show_ratio, timed
from _real import IMAGENET, PHOTOGRAPHS, place
from torchvision import datasets, transforms

from neuroprofile import Classifier
from neuroprofile.arrays import usable_cores

FEW = 290


def linked(folder: Path, count: int) -> Path:
    (folder / "flowers").mkdir(parents=True)
    for path in sorted(place("flower_photos/dataset/train").glob("*/*.jpg"))[:count]:
        (folder / "flowers" / f"{path.parent.name}_{path.name}").symlink_to(path)
    return folder


def loader_loop(module: Any, folder: Path, workers: int, size: int) -> None:
    normalise = transforms.Normalize(IMAGENET["mean"], IMAGENET["std"])
    steps = transforms.Compose(
        [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
    )
    with torch.no_grad():
        for batch, _ in torch.utils.data.DataLoader(
            datasets.ImageFolder(folder, steps), size, num_workers=workers
        ):
            module(batch)


def main() -> None:
    module = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    net = Classifier(module, preprocess=PHOTOGRAPHS, layers="auto")
    if sys.argv[1:]:
        trace = net.trace(sys.argv[1])
        kept = sum(array.nbytes for array in (trace.activations, trace.logits, *trace.layers.values()))
        print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - kept)
        return
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (linked(Path(scratch, str(count)), count) for count in (FEW, 10 * FEW))
        small, large = (
            int(subprocess.check_output([sys.executable, __file__, each])) for each in (few, many)
        )
        print(f"Memory, traces aside: {large / small:.3g} ({large / 1e6:.0f} MB / {small / 1e6:.0f} MB)")
        ours = timed(partial(net.trace, few), 2)[0]
        loops = (
            partial(loader_loop, module, few, workers, size)
            for workers in (0, usable_cores())
            for size in (4, 16)
        )
        show_ratio("trace / the fastest DataLoader loop", ours, min(timed(loop, 2)[0] for loop in loops))


if __name__ == "__main__":
    main()
