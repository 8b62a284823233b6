"""A stage's results on their way into the run folder."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import Image
from matplotlib.figure import Figure

from neuroprofile.arrays import Array, batches
from neuroprofile.checks import BadInput
from neuroprofile.csv_tables import write_table
from neuroprofile.files import digest, mapped_file, write_json, write_text, writing
from neuroprofile.paper.layouts import Layouts
from neuroprofile.progress import progress
from neuroprofile.run.folder import table_path
from neuroprofile.trace import Trace, Traceable


class Outputs:
    """Files wait in a side folder until `move_in`, so a notebook that stops halfway changes nothing."""

    def __init__(self, folder: Path, side: str) -> None:
        self._folder, self._side = folder, folder / ".work" / side
        self._written: set[str] = set()
        self.hashes: dict[str, str] = {}
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self._side, ignore_errors=True)

    def path(self, relative: str) -> Path:
        self._written.add(relative)
        path = self._side / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name: str, result: Any) -> Any:
        """Write a result in the form and place that suit its kind, and return what a notebook should show."""
        match result:
            case None:
                pass
            case pd.DataFrame():
                write_table(self.path(table_path(name)), result)
            case Figure():
                return self._write_figure(name, result)
            case Layouts():
                for key, layout in result.items():
                    write_text(self.path(f"tables/{key}.tex"), layout.latex())
            case dict():
                write_json(self.path(f"{name}.json"), result)
            case _:
                result.save(self.path(f"{name}.npz"))
        return result

    def write_array(self, name: str, array: Array) -> Path:
        """A batch at a time, and not through a mapping, whose pages would count as memory."""
        path = self.path(f"{name}.npy")
        path.unlink(missing_ok=True)  # an earlier run of the cell may still have it mapped
        with writing(path), path.open("wb") as stream:
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": tuple(map(int, array.shape))}
            np.lib.format.write_array_header_1_0(stream, header)
            for part in batches(array.shape):
                stream.write(array[part].tobytes())
        return path

    def new_array(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return mapped_file(self.path(f"{name}.npy"), shape)

    def hash_all(self) -> None:
        """Each file must be waiting, or be in the run as an earlier `move_in` left it."""
        for relative in sorted(self._written):
            waiting, moved = self._side / relative, self._folder / relative
            if waiting.is_file():
                self.hashes[relative] = digest(waiting)
            elif not moved.is_file() or digest(moved) != self.hashes.get(relative):
                raise BadInput(
                    f"{relative} was removed or replaced after this notebook saved it, so the run stays as it "
                    "was. Run all of the cells again."
                )

    def move_in(self) -> None:
        for relative in self._written:
            if (waiting := self._side / relative).is_file():
                (self._folder / relative).parent.mkdir(exist_ok=True)
                waiting.replace(self._folder / relative)
        self.discard()

    def _write_figure(self, name: str, figure: Figure) -> Image:
        png = self.path(f"figures/{name}.png")
        with writing(png):
            figure.savefig(png, dpi=max(130, 900 / figure.get_figwidth()))
        figure.set_layout_engine("none")  # laid out once is enough
        with writing(pdf := self.path(f"figures/{name}.pdf")):
            figure.savefig(pdf, metadata={"CreationDate": None})
        return Image(png.read_bytes(), alt=name.replace("_", " "), width=round(figure.get_figwidth() * 90))


def trace_into(
    new_array: Callable[[str, tuple[int, ...]], np.ndarray],
    net: Traceable,
    images: Array,
    description: str | None = None,
) -> Trace:
    """Trace images a batch at a time, into an array that `new_array(part, shape)` makes for each of `parts_of`."""
    empty = net.trace(images[:0])
    arrays = [new_array(part, (len(images), values.shape[1])) for part, values in parts_of(empty).items()]
    with progress(description, len(images)) as bar:
        for part in empty.signature.batches(images.shape):
            for array, values in zip(arrays, parts_of(net.trace(images[part])).values(), strict=True):
                array[part] = values
            bar.update(part.stop - part.start)
    return trace_from(arrays, empty)


def parts_of(trace: Trace) -> dict[str, np.ndarray]:
    """By number, since a layer's name may not be fit for a file."""
    layers = {f"layer_{k}": values for k, values in enumerate(trace.layers.values())}
    return {"activations": trace.activations, "logits": trace.logits, **layers}


def trace_from(parts: Sequence[np.ndarray], like: Trace) -> Trace:
    return Trace(*parts[:2], layers=dict(zip(like.layers, parts[2:], strict=True)), identity=like.identity)
