"""A notebook's handle on its run folder."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from IPython.display import Image, display

from neuroprofile.files import digest, write_json, written_whole
from neuroprofile.seeds import child_seed
from neuroprofile.study.csv_tables import write_table
from neuroprofile.study.manifest import Manifest, locked, result_hash, source_hashes
from neuroprofile.study.provenance import software
from neuroprofile.study.report import write_report
from neuroprofile.study.resources import default_run_folder
from neuroprofile.study.run import Run
from neuroprofile.study.settings import changed, preset_sizes, require_known
from neuroprofile.study.shown import Paragraph, Table, as_text, column_kinds
from neuroprofile.study.stages import LAST_OF_PAPER, STAGES, later_than

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# How `neuroprofile run` tells a notebook that it holds the folder, and that the user trusts the model.
BATCH_VARIABLE, TRUST_VARIABLE = "NEUROPROFILE_BATCH", "NEUROPROFILE_BATCH_TRUST"
_CONTROLS = ("run_dir", "preset", "trust_model")


class BadInput(ValueError):
    """The user's files or settings are at fault, not the notebook: a batch run exits with status 2."""


@contextmanager
def blaming_input() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise BadInput(str(error)) from error


class Stage:
    """Start a stage with the values of its notebook's parameters cell, found in `namespace`.

    Everything is written to a side folder and moved into the run by `finish`, so a notebook that
    stops halfway leaves the run as it was.
    """

    def __init__(self, name: str, namespace: Mapping[str, Any]) -> None:
        self.name, self._spec = name, STAGES[name]
        self._batch = os.environ.get(BATCH_VARIABLE)
        self._started = time.monotonic()
        with blaming_input():
            for injected in _injected_names(namespace):
                require_known(injected, (*_CONTROLS, *self._spec.settings))
            trust = namespace.get("trust_model") is True or bool(
                self._batch and os.environ.get(TRUST_VARIABLE)
            )
            self.run = Run(namespace.get("run_dir") or default_run_folder("lab"), trust=trust)
            manifest, preset = self.run.manifest, namespace.get("preset")
            manifest.require_ours()
            self._require_inputs()
            self.preset = preset or manifest.preset
            given = {n: namespace[n] for n in self._spec.settings if namespace.get(n) is not None}
            self.requested = changed(manifest.settings | (preset_sizes(preset) if preset else {}), given)
            self.settings = {n: self.requested[n] for n in self._spec.settings}
            self._sources = source_hashes(name, self.settings)
            with self._holding_folder():
                self._scratch = self.run.folder / ".work" / (name if self._batch else f"{name}-by-hand")
                shutil.rmtree(self._scratch, ignore_errors=True)
        self._seeds: dict[str, int] = {}
        self._files: dict[str, str] = {}
        self._notes: dict[str, dict[str, Any]] = {"findings": {}, "figures": {}, "tables": {}, "warnings": {}}

    def seed(self, use: str) -> int:
        self._seeds[use] = child_seed(self.settings["seed"], use)
        return self._seeds[use]

    def path(self, relative: str) -> Path:
        """Where to write one of the stage's declared outputs."""
        if not self._spec.declares(relative):
            raise ValueError(f"{self.name} does not declare {relative} among its outputs in study/stages.py.")
        return self._scratch_path(relative)

    def save_array(self, relative: str, array: np.ndarray) -> None:
        with written_whole(self.path(f"{relative}.npy")) as scratch:
            np.save(scratch, array)

    def new_array(self, relative: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An array on disk, to fill a batch at a time."""
        path = self.path(f"{relative}.npy")
        path.unlink(missing_ok=True)  # an earlier run of the cell may still have it mapped
        return np.lib.format.open_memmap(path, "w+", dtype, shape)

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        write_table(self.path(f"tables/{name}.csv"), table)

    def finding(self, key: str, text: str) -> None:
        """Show a computed sentence, and keep it for the report."""
        self._notes["findings"][key] = text
        display(Paragraph("Finding.", text))

    def warn(self, key: str, text: str) -> None:
        """Show a warning here, in the terminal of a batch run and at the top of the report."""
        self._notes["warnings"][key] = text
        display(Paragraph("Warning.", text))

    def table(
        self,
        key: str,
        table: pd.DataFrame,
        caption: str,
        *,
        formats: dict[str, str] | str = ".3g",
        csv: str | None = None,
    ) -> None:
        """Show a table, and keep it for the report. `csv` names the saved table that it comes from."""
        cells = as_text(table, formats)
        content = {
            "columns": list(cells.columns),
            "kinds": column_kinds(cells),
            "rows": cells.to_numpy().tolist(),
        }
        self._notes["tables"][key] = {"caption": caption, "csv": csv, **content}
        display(Table(cells, caption))

    def figure(self, key: str, figure: "Figure", *, caption: str, alt: str, table: str | None = None) -> None:
        """Show a figure, and save it as PNG and PDF. `table` is the key of the table with its numbers."""
        png = self._scratch_path(f"figures/{key}.png")
        figure.savefig(png, dpi=130)
        figure.set_layout_engine("none")  # laid out once is enough
        figure.savefig(png.with_suffix(".pdf"), metadata={"CreationDate": None})
        self._notes["figures"][key] = {"caption": caption, "alt": alt, "table": table}
        display(
            Image(png.read_bytes(), alt=alt, width=round(figure.get_figwidth() * 90)), Paragraph("", caption)
        )

    def finish(self) -> None:
        """Move the outputs into the run and record the stage."""
        write_json(self._scratch_path(f"notes/{self.name}.json"), self._notes)
        written = {
            p.relative_to(self._scratch).as_posix(): p
            for p in sorted(self._scratch.rglob("*"))
            if p.is_file()
        }
        self._files |= {relative: digest(path) for relative, path in written.items()}
        with self._holding_folder():
            manifest = Manifest(self.run.folder)
            # Unrecorded first: if the process dies among the moves, the stage counts as not run.
            earlier = manifest.records.pop(self.name, {}).get("files", {})
            if not self._batch:
                for later in set(later_than(self.name)) & set(manifest.records):
                    manifest.records[later]["inputs"] = None
                manifest.preset, manifest.settings = self.preset, self.requested
            manifest.save()
            for relative in set(earlier) - set(self._files):
                if (old := self.run.folder / relative).resolve().is_relative_to(self.run.folder.resolve()):
                    old.unlink(missing_ok=True)
            for relative, path in written.items():
                (self.run.folder / relative).parent.mkdir(exist_ok=True)
                path.replace(self.run.folder / relative)
            shutil.rmtree(self._scratch)
            manifest.records[self.name] = self._record()
            manifest.save()
            if not self._batch and manifest.stands(LAST_OF_PAPER):
                write_report(Run(self.run.folder))
        if not self._batch:
            print(f"Saved {len(self._files)} files in {self.run.folder.resolve()}.")

    def _record(self) -> dict[str, Any]:
        return {
            "preset": self.preset,
            "settings": self.settings,
            "seeds": self._seeds,
            "sources": self._sources,
            "inputs": self.run.manifest.input_hashes(self.name),
            "files": self._files,
            "result": result_hash(self.name, self._files),
            "batch": self._batch,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self._started, 1),
            **software(),
        }

    def _require_inputs(self) -> None:
        if missing := self.run.manifest.first_missing(self._spec.inputs):
            raise ValueError(
                f"Run {missing}.ipynb first: its results in {self.run.folder.resolve()} are missing or out of date. "
                "Or set run_dir to a finished run."
            )

    def _holding_folder(self) -> AbstractContextManager[None]:
        return nullcontext() if self._batch else locked(self.run.folder)

    def _scratch_path(self, relative: str) -> Path:
        path = self._scratch / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """The names in the cell that papermill added. It only warns about those that it does not know."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    return [line.partition(" = ")[0] for line in "".join(cells[-1:]).splitlines() if line[:1].isalpha()]
