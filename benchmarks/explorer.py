"""How long each kind of update of the explorer takes, from a control's new value to the updated widgets."""

import argparse
import time
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.cli.folders import open_folder
from neuroprofile.explore.exploring import explorer_of
from neuroprofile.explore.panels import Explorer

MOVES = 40


def moves(explorer: Explorer) -> dict[str, tuple[Any, Iterable[Any]]]:
    """For each kind of update, a control and the values to give it."""
    images, neurons, failures = explorer.images, explorer.neurons, explorer.failures

    def dragged(control: Any) -> tuple[Any, Iterable[float]]:
        return control.slider, np.linspace(control.slider.min, control.slider.max, MOVES).tolist()

    def chosen(dropdown: Any) -> tuple[Any, Iterable[Any]]:
        return dropdown, [value for _, value in dropdown.options]

    return {
        "rotation": dragged(images.controls["rotate"]),
        "shift": dragged(images.controls["shift_x"]),
        "scale": dragged(images.controls["scale_x"]),
        "image": chosen(images.image),
        "class": chosen(images.label),
        "bin width": dragged(neurons.bin_width),
        "neuron": (neurons.neuron, range(neurons.neuron.max + 1)),
        "failure page": (failures.page, range(1, failures.page.max + 1)),
        "failure filter": chosen(failures.label),
    }


def milliseconds(explorer: Explorer, control: Any, values: Iterable[Any]) -> list[float]:
    """The time of each move that changes the control, which is then put back."""
    original, taken = control.value, []
    for value in islice(cycle(values), MOVES):
        if value != control.value:
            start = time.perf_counter()
            control.value = value
            taken.append(1000 * (time.perf_counter() - start))
            if explorer.alert.value:
                raise RuntimeError(f"An update failed: {explorer.alert.value}")
    control.value = original
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", nargs="?", type=Path, default=Path("runs/paper"), metavar="RUN_DIR")
    parser.add_argument("--trust-model", action="store_true", help="load a model with a Lambda layer")
    options = parser.parse_args()
    start = time.perf_counter()
    try:
        explorer = explorer_of(open_folder(options.run_dir, trust=options.trust_model))
    except ValueError as error:
        parser.error(str(error))
    opening, step = time.perf_counter() - start, explorer.images.rotation_step
    print(f"Opened in {opening:.1f} s. The whole rotation has a point every {step}°.")
    print(f"{'update':<16}{'median ms':>10}{'worst ms':>10}")
    for kind, (control, values) in moves(explorer).items():
        if taken := milliseconds(explorer, control, values):
            print(f"{kind:<16}{np.median(taken):>10.0f}{max(taken):>10.0f}")


if __name__ == "__main__":
    main()
