"""ResNet-20 in ONNX: scoring, the exported file and a first answer against the bare model, and Dask's workers."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from _common import measured
from _real import IMAGENET, place, resnet_20

from neuroprofile import Audit, Preprocess, load_images

FIRST = "import sys, neuroprofile; neuroprofile.Audit.load(sys.argv[1]).score(sys.argv[2])"


def ratio(ours: Callable[[], object], bare: Callable[[], object], calls: int) -> str:
    """The median of alternating tries."""

    def seconds(work: Callable[[], object]) -> float:
        time.sleep(0.2)  # the other's threads may still spin
        work()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - began) / calls

    tries = [(seconds(ours), seconds(bare)) for _ in range(7)]
    floor = statistics.median(each for _, each in tries)
    return f"{statistics.median(a / b for a, b in tries):.2f} times {1000 * floor:.3g} ms"


def audit_in(folder: Path) -> Audit:
    if not (folder / "audit/audit.json").exists():
        import torch

        folder.mkdir(parents=True, exist_ok=True)
        example, batch = (torch.zeros(2, 3, 32, 32),), ({0: torch.export.Dim("n")},)
        torch.onnx.export(resnet_20(), example, folder / "m.onnx", dynamic_shapes=batch, external_data=False)
        sets = {name: place(f"CIFAR-10-dataset/{name}") for name in ("test", "train")}
        Audit.run(folder / "m.onnx", preprocess=Preprocess(**IMAGENET), out=folder / "audit", **sets)  # type: ignore[arg-type]
    return Audit.load(folder / "audit")


def one_process(folder: Path) -> None:
    audit, paths = audit_in(folder), sorted(place("CIFAR-10-dataset/test").glob("*/*"))[::39][:256]
    images, bare = (
        load_images(pd.DataFrame({"file": paths})).images,
        onnxruntime.InferenceSession(folder / "m.onnx"),
    )
    guarded = (
        onnxruntime.InferenceSession(audit.export(folder / "guarded.onnx"))
        if hasattr(audit, "export")
        else None
    )
    for some, calls in ((images[:1], 200), (images, 3)):
        tensor = np.ascontiguousarray(
            Preprocess(**IMAGENET).normalised(some.astype(np.float32)).transpose(0, 3, 1, 2)
        )
        plain = partial(bare.run, None, {bare.get_inputs()[0].name: tensor})
        print(f"audit.score, {len(some)}: {ratio(partial(audit.score, some), plain, calls)}")
        if guarded:
            print(
                f"The file, {len(some)}: {ratio(partial(guarded.run, None, {'images': some}), plain, calls)}"
            )
    commands = [FIRST, str(audit.folder), str(paths[0])], ["import onnxruntime, pandas"]
    first, imports = (partial(subprocess.run, [sys.executable, "-c", *each], check=True) for each in commands)
    print(f"The first answer, over the imports: {ratio(first, imports, 1)}")


def on_workers(folder: Path) -> None:
    paths, results = sorted(place("CIFAR-10-dataset/train").glob("*/*")), {}
    for n, workers in ((10_000, 2), (100_000, 2), (100_000, 1)):
        pd.DataFrame({"file": (paths * 2)[:n]}).to_csv(folder / "list.csv", index=False)
        command = [
            "score",
            folder / "audit",
            folder / "list.csv",
            "--out",
            folder / "scores.csv",
            "--workers",
            workers,
        ]
        results[n, workers] = measured(
            [sys.executable, "-m", "neuroprofile", *map(str, command)], {"OMP_NUM_THREADS": "1"}
        )
    (_, few), (two, many), (one, _) = results.values()
    print(f"Two workers: {one / two:.2f} times as fast as one ({two:.0f} s for 100,000 files)")
    print(f"Memory for ten times the files: {many / few:.2f} times {few / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/serving"), help="keeps the audit for the next time"
    )
    one_process(out := parser.parse_args().out.absolute())
    on_workers(out)
