"""A notebook's handle on its run folder."""

import os
import re
import time
import uuid
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from IPython import get_ipython
from IPython.display import display

from neuroprofile.arrays import Array, child_seed, sample_rows
from neuroprofile.changes.catalogue import FAMILIES, Scope
from neuroprofile.changes.families import Family
from neuroprofile.changes.suite import Suite
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data.dataset import Split, are_thumbnails
from neuroprofile.display import listed
from neuroprofile.models.classifier import Classifier, can_fine_tune
from neuroprofile.runs import stages
from neuroprofile.runs.folder import Outputs, Run, trace_into
from neuroprofile.runs.inputs import write_model
from neuroprofile.runs.manifest import RUN, Manifest, Record, locked, recover, software, source_hashes
from neuroprofile.runs.scoring import about
from neuroprofile.runs.settings import PRESETS, Settings, Values, changed, preset_sizes, require_known
from neuroprofile.runs.stages import STAGES, default_run_folder, settings_taken
from neuroprofile.study.inputs import Inputs
from neuroprofile.trace import Trace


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
        return about(name, result, self)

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
        from neuroprofile.study.article import write_report

        print(f"Saved {len(self.outputs.hashes)} files in {self.folder.resolve()}.")
        if not manifest.first_missing(stages.LAST_OF_PAPER):
            write_report(Run(self.folder))

    def _holding_folder(self) -> AbstractContextManager[None]:
        return nullcontext() if self._batch else locked(self.folder)


class Request(NamedTuple):
    """`edits` has [before, after] for whatever the cell changed in the folder, so that it can be undone."""

    preset: str
    settings: Values
    edits: dict[str, list[Any]]


def request_of(stage: str, namespace: Mapping[str, Any], manifest: Manifest, *, batch: bool) -> Request:
    """A value in the cell counts. None leaves the folder's, as it was before this notebook's last edit."""
    injected, held = injected_names(namespace), manifest.settings | {"preset": manifest.preset}
    undone = {} if batch or stage not in manifest.records else _before_edits(manifest.records[stage], held)
    folder = held | undone

    given = {name: namespace[name] for name in settings_taken(stage) if namespace.get(name) is not None}
    untouched = [name for name, default in defaults_shown(stage).items() if given.get(name) == default]
    if injected:  # a papermill call changes only what it names
        given = {name: given[name] for name in given if name in injected or name not in untouched}
    preset = namespace.get("preset")
    sizes = preset_sizes(preset) if preset else {}
    settings = changed({name: folder[name] for name in manifest.settings} | sizes, given)
    now = settings | {"preset": preset or folder["preset"]}
    defaults = [name for name in untouched if name in given and name not in injected]
    reverted = [name for name in undone if name not in given and name not in sizes and name not in injected]
    for name in ("preset", *settings_taken(stage)):
        if name in (*defaults, *reverted) and now[name] != held[name]:
            print(f"The folder had {name} = {held[name]!r}. As the cell above stands, it is {now[name]!r}.")

    lasting = {*injected, *defaults, *(sizes if "preset" in injected else ())}
    edits = {name: [folder[name], now[name]] for name in now.keys() - lasting if now[name] != folder[name]}
    return Request(now["preset"], settings, edits)


def _before_edits(record: Record, folder: Values) -> Values:
    """What the folder had, where a notebook's edits still stand. A preset's size is that of today's preset."""
    edits = record.get("edits", {})
    before = {name: old for name, (old, new) in edits.items() if folder[name] == new}
    if before and "preset" not in before:
        then, now = preset_sizes(record["preset"]), preset_sizes(folder["preset"])
        before |= {name: now[name] for name in then if name in before and before[name] == then[name]}
    return before


def defaults_shown(stage: str) -> Values:
    """The settings that have a value in the cell. The others follow the preset or an earlier notebook."""
    order = list(STAGES)
    earlier = {name for each in order[: order.index(stage)] for name in settings_taken(each)}
    own = (name for name in settings_taken(stage) if name not in earlier and name not in PRESETS["quick"])
    return {name: value for name in own if (value := Settings.model_fields[name].default) is not None}


def injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """The names in the cell that papermill added. It only warns of those that the notebook does not have."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    return re.findall(r"(?m)^(\w+) = ", "".join(cells[-1:]))


_INTO_VIEW = {"application/javascript": "setTimeout(() => element.scrollIntoView({block: 'center'}), 300)"}


def scroll_to_errors() -> None:
    if shell := get_ipython():
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    if result.error_in_exec:
        display(_INTO_VIEW, raw=True)
