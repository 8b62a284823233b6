"""The standard study in a new folder: the time of each notebook, and the peak memory while it runs."""

import argparse
import sys
import time
from pathlib import Path

from _common import memory_of

from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.stages import LAST_OF_PAPER, STAGES


def main(folder: Path) -> None:
    start, began = time.perf_counter(), time.time()
    command = [sys.executable, "-m", "neuroprofile", "run", "--preset", "paper", "--out", folder]
    samples = [(time.time(), size) for size in memory_of(command)]
    total, records = time.perf_counter() - start, RunManifest(folder).records
    since = began
    for name in STAGES:
        end = (folder / "notebooks" / f"{name}.ipynb").stat().st_mtime
        peak = max(size for when, size in samples if since <= when <= end)
        print(f"{name}: {records[name]['seconds'] / 60:.1f} min, {peak / 1e9:.2f} GB")
        if name == LAST_OF_PAPER:
            print(f"The paper's notebooks: {(end - began) / 60:.1f} min")
        since = end
    print(f"In all: {total / 60:.1f} min, {max(size for _, size in samples) / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/paper"))
    if (folder := parser.parse_args().folder).exists():
        parser.error(f"{folder} exists, so stages would be skipped. Name a new folder.")
    main(folder)
