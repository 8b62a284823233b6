"""A notebook's handle on its run folder."""

import os
import time
import uuid
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array
from neuroprofile.changes.families import Family
from neuroprofile.changes.suite import Suite
from neuroprofile.changes.table import FAMILIES, Scope
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data.dataset import Split, are_thumbnails
from neuroprofile.models.classifier import Classifier, can_fine_tune
from neuroprofile.resources import default_run_folder
from neuroprofile.run import cautions, stages
from neuroprofile.run.folder import Run
from neuroprofile.run.inputs import Inputs, write_model
from neuroprofile.run.manifest import RUN, Manifest, Record, locked, source_hashes
from neuroprofile.run.outputs import Outputs, trace_into
from neuroprofile.run.parameters import injected_names, request_of
from neuroprofile.run.provenance import software
from neuroprofile.run.recovery import recover
from neuroprofile.run.scrolling import scroll_to_errors
from neuroprofile.run.settings import require_known
from neuroprofile.seeds import child_seed, sample_rows
from neuroprofile.trace import Trace
from neuroprofile.wording import listed


class Stage(Run):
    """Start a stage with the values of its notebook's parameters cell, found in `namespace`.

    `settings` has those alone. What the notebook reads is noted, and what it saves enters the run at `finish`.
    """

    kind, usual_folder = RUN, "lab"

    def __init__(self, name: str, namespace: Mapping[str, Any]) -> None:
        self.name, self._started, self._batch = name, time.monotonic(), os.environ.get(stages.BATCH_VARIABLE)
        trusted = namespace.get("trust_model") is True or (
            self._batch and os.environ.get(stages.TRUST_VARIABLE)
        )
        self._edits: dict[str, list[Any]] = {}
        if not self._batch:
            scroll_to_errors()
        with blaming_input():
            folder = namespace.get("run_dir") or default_run_folder(self.usual_folder)
            if name == self.kind.first:
                recover(Path(folder), self.kind, print)
            super().__init__(folder, trust=bool(trusted), kind=self.kind)
            for injected in injected_names(namespace):
                require_known(injected, ("trust_model", *stages.parameters(name)))
            self._adopt_parameters(namespace)
            self.manifest.require_ours()
            if missing := [f"{each}.ipynb" for each in stages.needs(name) if not self.manifest.stands(each)]:
                raise ValueError(
                    f"Run {missing[0]} first{f', then {listed(missing[1:])}' if missing[1:] else ''}: the results "
                    f"in {self.folder.resolve()} are missing or out of date. Or set run_dir to a finished run."
                )
            self.sources = source_hashes(name, vars(self.settings))
            with self._holding_folder():
                # Two kernels may have one notebook open, but only one batch run holds the folder.
                self.outputs = Outputs(self.folder, name if self._batch else f"{name}-{uuid.uuid4().hex}")
        if not self._batch:
            weakref.finalize(self, self.outputs.discard)
        self._seeds: dict[str, int] = {}
        self._saved: set[str] = set()
        self.warnings: list[str] = []
        pd.set_option("display.html.use_mathjax", False)  # a class may be called "$a_$"
        pd.set_option("display.max_colwidth", None)  # a rule cut short says nothing
        # `cautions` says the same when the detector is saved, and the report then has it too.
        warnings.filterwarnings(
            "ignore", "Classes .* calibrated on all inputs pooled|The error model falls back"
        )

    def seed(self, use: str) -> int:
        self._seeds[use] = child_seed(self.settings.seed, use)
        return self._seeds[use]

    def choose(self, n: int, size: int | None, use: str) -> np.ndarray:
        """A seeded sample of the numbers under `n`, in order; all of them if `size` is None."""
        return sample_rows(np.arange(n), size, self.seed(use))

    def sample(self, split: Split, size: int | None, use: str) -> Split:
        """A seeded sample of `size` images, or all if that is None."""
        return split[self.choose(len(split), size, use)]

    def families(self, net: Classifier, names: Iterable[str] = FAMILIES) -> dict[str, Family]:
        """The families of these names, by default all, within this stage's bounds."""
        scope = Scope(net, self.dataset, self.settings, self.seed)
        made = {name: FAMILIES[name](scope) for name in names}
        if lacking := [name.upper() for name in made if made[name] is None]:
            self.warn(f"{listed(lacking)} are left out: no gradient reaches this model's input.")
        return {name: family for name, family in made.items() if family is not None}

    def fine_tunes(self, net: Classifier) -> bool:
        """Whether the experiment is asked for, and can be done."""
        if self.settings.fine_tune and not can_fine_tune(net, self.dataset.shape):
            self.warn("Fine-tuning is left out: it needs a Keras model with weights that a gradient reaches.")
            return False
        return self.settings.fine_tune

    def warn(self, text: str) -> None:
        """Show a warning here, in the terminal of a batch run and at the top of the report."""
        if text not in self.warnings:
            self.warnings.append(text)
        print(f"Warning: {text}")

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """Leave a step out, with a warning, if this run's model or images rule it out."""
        try:
            yield
        except BadInput as error:
            self.warn(f"{self.name} leaves out {what}. {error}")

    def save(self, name: str, result: Any) -> Any:
        """Keep a table, a figure or anything with a `save` method, and return it to look at. None keeps nothing."""
        shown = self.outputs.write(name, result)
        self._saved.add(name)
        for text in self._cautions(name, result):
            self.warn(text)
        return shown

    def save_suite(self, name: str, suite: Suite | None) -> Suite | None:
        """Keep as many of the cases as memory holds, and return those."""
        if suite is not None and len(held := suite.held()) < len(suite):
            self.warn(
                f"These images are large, so {name}.npz keeps {len(held):,} of the {len(suite):,} failures."
            )
        return self.save(name, None if suite is None else held)

    def save_network(self, name: str, net: Classifier, inputs: Inputs) -> Classifier:
        """Keep the network and its images, or else what the run needs to find them again."""
        write_model(self, name, net, inputs.dataset)
        self._saved.add(name)
        return net

    def save_images(self, name: str, images: Array) -> None:
        """Keep them if they are small."""
        if are_thumbnails(images.shape[1:]):
            self.outputs.write_array(name, images)
        self._saved.add(name)

    def save_trace(self, name: str, net: Classifier, images: Array) -> Trace:
        """Trace images onto disk, a batch at a time."""
        self._saved.discard(name)  # until it is whole

        def new(part: str, shape: tuple[int, ...]) -> np.ndarray:
            return self.outputs.new_array(f"{name}_{part}", shape)

        trace = trace_into(new, net, images, f"tracing {name.rpartition('/')[2]}")
        self._saved.add(name)
        return trace

    def finish(self) -> None:
        """Move the results into the run and record the stage, if every cell that saves something has run."""
        if unsaved := [name for name in stages.results(self.name) if name not in self._saved]:
            raise BadInput(
                f"{self.name} has not saved {listed(unsaved)} since it was opened, so the run stays as it was. "
                "Run all of its cells."
            )
        with self._holding_folder():
            self.outputs.hash_all()
            manifest = Manifest(self.folder, self.kind)
            # Unrecorded first: if the process dies among the moves, the stage counts as not run.
            earlier = manifest.records.pop(self.name, {}).get("files", {})
            if not self._batch or self.kind != RUN:
                manifest.preset, manifest.settings = self.preset, self.requested
            manifest.save()
            for relative in earlier.keys() - self.outputs.hashes.keys():
                if (old := self.folder / relative).resolve().is_relative_to(self.folder.resolve()):
                    old.unlink(missing_ok=True)
            self.outputs.move_in()
            manifest.records[self.name] = self._record()
            manifest.save()
            if not self._batch or self.kind != RUN:
                self._report(manifest)

    def _adopt_parameters(self, namespace: Mapping[str, Any]) -> None:
        request = request_of(self.name, namespace, self.manifest, batch=bool(self._batch))
        self.preset, self.requested, self._edits = request
        self.settings = SimpleNamespace(**{n: self.requested[n] for n in stages.settings_taken(self.name)})

    def _cautions(self, name: str, result: Any) -> Iterable[str]:
        return cautions.about(name, result, self)

    def _note(self, entry: str) -> Any:
        if (writer := self.manifest.writer(entry)) and writer >= self.name:
            raise BadInput(f"{self.name} cannot read {entry}: a stage reads only what earlier ones wrote.")
        return super()._note(entry)

    def _record(self) -> Record:
        return {
            "preset": self.preset,
            "settings": vars(self.settings),
            "edits": self._edits,
            "seeds": self._seeds,
            "sources": self.sources,
            "inputs": self.inputs,
            "files": self.outputs.hashes,
            "warnings": self.warnings,
            "batch": self._batch,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self._started, 1),
            **software(),
        }

    def _report(self, manifest: Manifest) -> None:
        from neuroprofile.report.study import write_report

        print(f"Saved {len(self.outputs.hashes)} files in {self.folder.resolve()}.")
        if not manifest.first_missing(stages.LAST_OF_PAPER):
            write_report(Run(self.folder))

    def _holding_folder(self) -> AbstractContextManager[None]:
        return nullcontext() if self._batch else locked(self.folder)
