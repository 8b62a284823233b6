"""Whole audits with the defaults: their time, their memory, and the share that is the network's forward passes."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from _common import measured
from _real import IMAGENET, place

SUBJECTS = Path(__file__).with_name("_models.py")
FLAGS = ["--trust-model", "--input-scale", "1/255"]
FLAGS += [word for name in ("mean", "std") for word in (f"--{name}", ",".join(map(str, IMAGENET[name])))]


def resnet_20() -> list[str | Path]:
    cifar = place("CIFAR-10-dataset")
    return [
        *(f"{SUBJECTS}:resnet_20", "--test", cifar / "test", "--train", cifar / "train"),
        *("--unfamiliar", place("CIFAR-100-dataset/test")),
    ]


def flowers() -> list[str | Path]:
    photographs = place("flower_photos/dataset")
    return [
        *(f"{SUBJECTS}:flowers", "--test", photographs / "val", "--train", photographs / "train"),
        *("--resize", "256", "--crop", "224"),
    ]


NETWORKS = {"resnet-20": resnet_20, "flowers": flowers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=[*NETWORKS], default=[*NETWORKS])
    parser.add_argument(
        "--out", type=Path, default=Path("runs/audits"), help="a folder without earlier audits"
    )
    options = parser.parse_args()
    out = options.out.absolute()
    if taken := [name for name in options.networks if (out / name).exists()]:
        parser.error(f"{out / taken[0]} exists, and its traces would be used again. Remove it.")
    arguments = {name: NETWORKS[name]() for name in options.networks}
    out.mkdir(parents=True, exist_ok=True)
    environment = {"AUDITED_FOLDER": str(out)}
    if "flowers" in options.networks:
        subprocess.run([sys.executable, SUBJECTS], env=os.environ | environment, check=True)
    for name in options.networks:
        command = [
            sys.executable,
            "-m",
            "neuroprofile",
            "audit",
            *arguments[name],
            *FLAGS,
            "--out",
            out / name,
        ]
        seconds, peak = measured(command, environment)
        passes = json.loads((out / "passes.json").read_text())
        print(
            f"{name}: {seconds / 60:.1f} min, {peak / 1e9:.2f} GB; {passes['images']:,} forward passes took "
            f"{passes['seconds'] / seconds:.0%} of the time",
            flush=True,
        )


if __name__ == "__main__":
    main()
