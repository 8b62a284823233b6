"""A stage's results on their way into the run folder."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import Image
from matplotlib.figure import Figure

from neuroprofile.csv_tables import write_table
from neuroprofile.files import digest, write_json, write_text
from neuroprofile.paper.layouts import Layouts
from neuroprofile.run.folder import table_path


class Outputs:
    """Files wait in a side folder until `move_into`, so a notebook that stops halfway changes nothing."""

    def __init__(self, side: Path) -> None:
        self._side = side
        self.hashes: dict[str, str] = {}
        shutil.rmtree(side, ignore_errors=True)

    def path(self, relative: str) -> Path:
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

    def new_array(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An array on disk, to fill a batch at a time."""
        path = self.path(f"{name}.npy")
        path.unlink(missing_ok=True)  # an earlier run of the cell may still have it mapped
        return np.lib.format.open_memmap(path, "w+", dtype, shape)

    def hash_all(self) -> None:
        self.hashes |= {relative: digest(self._side / relative) for relative in self._waiting()}

    def move_into(self, folder: Path) -> None:
        for relative in self._waiting():
            (folder / relative).parent.mkdir(exist_ok=True)
            (self._side / relative).replace(folder / relative)
        shutil.rmtree(self._side, ignore_errors=True)

    def _waiting(self) -> list[str]:
        return sorted(
            path.relative_to(self._side).as_posix() for path in self._side.rglob("*") if path.is_file()
        )

    def _write_figure(self, name: str, figure: Figure) -> Image:
        png = self.path(f"figures/{name}.png")
        figure.savefig(png, dpi=130)
        figure.set_layout_engine("none")  # laid out once is enough
        figure.savefig(png.with_suffix(".pdf"), metadata={"CreationDate": None})
        return Image(png.read_bytes(), alt=name.replace("_", " "), width=round(figure.get_figwidth() * 90))
