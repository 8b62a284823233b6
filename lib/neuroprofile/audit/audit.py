"""`Audit`: making one, opening one, and putting it to work on new images."""

import os
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from html import escape
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import pandas as pd
from threadpoolctl import ThreadpoolController

from neuroprofile.audit.comparison import Earlier, require_sound
from neuroprofile.audit.folder import RECORD, AuditFolder, AuditManifest
from neuroprofile.audit.gates import Gate, name_in, why_not_asked_for
from neuroprofile.audit.inputs import Subject, open_subject
from neuroprofile.audit.measures import Measures, count_steps
from neuroprofile.audit.own_families import named_families
from neuroprofile.audit.settings import AuditSettings, changed, require_parameters
from neuroprofile.audit.steps import Steps
from neuroprofile.changes.families import Family
from neuroprofile.checks import require_choice
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.display import Summarised, progress
from neuroprofile.images.catalogue import DEFAULT_FAMILIES
from neuroprofile.images.preprocess import Preprocess
from neuroprofile.models.opening import model_files
from neuroprofile.serving.export import export
from neuroprofile.serving.scoring import MAX_ERROR, Scorer
from neuroprofile.serving.sources import source_files, source_hashes
from neuroprofile.serving.watch import Watch
from neuroprofile.storage.bundled import default_run_folder
from neuroprofile.storage.files import PathLike, digest
from neuroprofile.storage.folder import Outputs
from neuroprofile.storage.junit import Case
from neuroprofile.storage.manifest import locked

_MOST_NAMED = 200  # newly broken images in a JUnit failure


class Audit(Summarised):
    """Where a model breaks, and which of its answers to accept. Made by `Audit.run` or `Audit.load`.

    `figures` is the content of audit.json, and `folder` has that and the page, which a notebook shows.
    """

    def __init__(self, run: AuditFolder, model: Any) -> None:
        self._run, self._scorer = run, Scorer(run, model)
        self._model_name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self.folder, self.figures = run.folder, run.facts("audit")

    @classmethod
    def run(
        cls,
        model: Any,
        test: Any,
        *,
        train: Any = None,
        unfamiliar: Any = None,
        out: PathLike | None = None,
        preprocess: Preprocess | None = None,
        classes: Iterable[str] | PathLike | None = None,
        changes: Iterable[str] | Mapping[str, Family | None] | None = None,
        by: Iterable[str] = (),
        group: str | None = None,
        against: "PathLike | Audit | None" = None,
        require: Iterable[str] = (),
        trust: bool = False,
        **settings: Any,
    ) -> Self:
        """Audit a model in this process. It is never trained.

        Args:
            model: a `Classifier`, or anything that one takes, a live object included.
            test: labelled images that it was not trained on: a path, a DataFrame that lists files, a data set
                object, or `(images, labels)`.
            train: its training images, likewise. They sharpen the monitor and the risk.
            unfamiliar: images of none of its classes, likewise.
            out: the folder, in which a killed audit goes on. By default one that lasts as long as the result.
            preprocess: how images become the model's input.
            classes: the names of the model's outputs, in order, or a file of them.
            changes: names of our families, by default all nine, or file.py:function; or families by name.
            by: columns of the test set, each value of which is a slice with figures of its own.
            group: a column, such as the patient, whose images stay together and count as one.
            against: an earlier audit of the same images, or its folder.
            require: gates, such as "accuracy>=0.9". `passed` says whether all hold.
            trust: let the model, or a change, run code from its file.
            settings: any others of docs/settings.md, such as `search_size=20`.
        """
        if model is None or test is None:
            raise ValueError("An audit needs a model and labelled test images: set model and test.")
        if not isinstance(preprocess, Preprocess | None):
            raise ValueError(f"preprocess must be a neuroprofile.Preprocess, not {preprocess!r}.")
        given = {"model": model, "test": test, "train": train, "unfamiliar": unfamiliar}
        given["against"] = against.folder if isinstance(against, Audit) else against
        named: dict[str, Any] = {name: x for name, x in given.items() if isinstance(x, str | os.PathLike)}
        named |= {"classes": classes, "require": require, "by": by or None, "group": group}
        named |= {} if changes is None or isinstance(changes, Mapping) else {"changes": changes}
        values = changed({}, named | settings, AuditSettings)
        gates, inputs = [*map(Gate.parse, values["require"])], source_files(values, given).values()
        families = named_families(changes if isinstance(changes, Mapping) else values["changes"], trust)
        values["changes"] = [*families]
        before = AuditFolder(values["against"]).require() if values["against"] else None
        if isinstance(against, Audit):
            against._run.require_unchanged()
        on_baseline = require_sound(before, values["despite"]) if before else []
        asked = [*values["changes"], *(name for name in given if given[name] is not None), *["by"] * bool(by)]
        _require_named(gates, {"changes": DEFAULT_FAMILIES | families})
        for gate in gates:
            if reason := why_not_asked_for(gate.key, asked):
                warnings.warn(f"The gate {gate} will fail. {reason}", stacklevel=2)

        with ExitStack() as temporary, ExitStack() as working:
            if out is None:
                temporary.callback(shutil.rmtree, out := tempfile.mkdtemp(prefix="neuroprofile-audit-"), True)
            manifest = AuditManifest.to_write(Path(out).expanduser().absolute(), inputs)
            working.enter_context(locked(folder := manifest.folder))
            # Our matrices are small, and OpenBLAS's idle threads would spin against the framework's.
            working.enter_context(ThreadpoolController().select(internal_api="openblas").limit(limits=1))
            if not manifest.path.exists():
                manifest.save()  # which claims the folder before any step writes to it
            working.callback((outputs := Outputs(folder, AuditManifest, RECORD)).discard)
            subject = open_subject(given, families, SimpleNamespace(**values), preprocess, trust, outputs)
            subject.notes.extend(on_baseline)
            known = [f"{name}.{x}" for name, values in subject.slices.items() for x in values.unique()]
            names = {"classes": subject.dataset.class_names} | ({"slices": known} if by else {})
            _require_named(gates, names)
            # The training images are known by the pixels of those that are used.
            sources = source_hashes({name: values[name] for name in ("model", "test")})
            design = subject.design(sources.get("test pictures", sources.get("test")))
            outputs.write("data/design", design)
            earlier = Earlier(before, subject, design) if before else None
            document = _measured(subject, folder, outputs, earlier)
            outputs.write("audit", document | {"gates": [gate.judged(document, asked) for gate in gates]})
            outputs.commit({"settings": values, "sources": sources, "after": manifest.before(RECORD)})
            from neuroprofile.audit.page import write_page  # here, since scoring needs no plotting library

            write_page(AuditFolder(folder))
            audit = cls(AuditFolder(folder), subject.net)
            weakref.finalize(audit, temporary.pop_all().close)
        return audit

    @classmethod
    def load(cls, folder: PathLike, *, trust: bool = False, model: Any = None) -> Self:
        """Read all that `score` needs. `model` is the audited model, or its name, if the folder cannot find it."""
        return cls(AuditFolder(folder, trust=trust).require(), model)

    @staticmethod
    def arguments_in(namespace: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of `run` that the audit's notebook has in its parameters cell."""
        require_parameters("audit", namespace)
        own = {"out": namespace["run_dir"] or default_run_folder("audit")}
        own["trust"] = namespace["trust_model"] is True
        return own | {name: namespace[name] for name in AuditSettings.model_fields}

    @property
    def passed(self) -> bool:
        """Whether every gate held."""
        return all(gate["passed"] for gate in self.figures["gates"])

    def table(self, name: str) -> pd.DataFrame:
        """One of the folder's tables, such as "outcomes" or "changes"."""
        files = self._run.manifest.records[RECORD]["files"]
        if name not in (names := [Path(each).stem for each in files if each.startswith("tables/")]):
            raise ValueError(f"This audit has no table {name!r}. It has: {', '.join(names)}.")
        return self._run.table(name)

    def score(self, images: Any, *, false_alarm_rate: float = FALSE_ALARM_RATE) -> pd.DataFrame:
        """The table of `neuroprofile score`, with a row for each image. Any thread may call it.

        `images` is an array of one image or of many, a Pillow picture, an upload's bytes or file, a path, a list of
        those, a data set object, or a DataFrame or Series that lists files, whose index the table keeps.
        """
        data = self._scorer.read(images, false_alarm_rate, partial(warnings.warn, stacklevel=3))
        scores = self._scorer.table(data.images, data.sources, false_alarm_rate)
        return scores if data.index is None else scores.set_axis(data.index)

    def watch(self, *, max_error: float = MAX_ERROR) -> Watch:
        """A new watch on a stream of images, which keeps the errors among those that it accepts near `max_error`."""
        return self._scorer.watch(max_error, self.score)

    def threshold(self, *, max_error: float = MAX_ERROR) -> float:
        """A fixed limit on the risk. It holds only while images are like the test images: in use, take a `watch`."""
        assert self._scorer.errors, "every audit has an error model"
        return self._scorer.errors.threshold(max_error=max_error)

    def export(self, path: PathLike, *, max_error: float = MAX_ERROR) -> Path:
        """Write the model and its risk as one ONNX file, if that gives the answers of `score`. See docs/serving.md."""
        settings, path = self._run.manifest.records[RECORD]["settings"], Path(path).expanduser()
        inputs = [Path(settings[name]) for name in ("test", "train", "unfamiliar") if settings[name]]
        export(
            self._scorer,
            path,
            max_error=max_error,
            test=self._run.split("test"),
            audit_id=digest(self._run.file("errors.npz")),
            protected=[*inputs, *model_files(settings["model"], self._model_name)],
        )
        return path

    def _summary(self) -> dict[str, str]:
        figures = self.figures
        return {"model": figures["model"], "test": figures["test"], "accuracy": f"{figures['accuracy']:.1%}"}

    def _repr_html_(self) -> str:
        """In a frame, which keeps the page's styles and links apart from the notebook's."""
        try:
            page = (self.folder / "report.html").read_text(encoding="utf-8")
        except FileNotFoundError:  # the audit was killed while it drew the page
            from neuroprofile.audit.page import page_html

            page = page_html(self._run)
        self._run.require_unchanged()  # after reading, so that the page is certainly this audit's
        page = escape(page.replace("<head>", '<head><base href="about:srcdoc">', 1))
        return f'<iframe title="The audit" srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'


def gate_cases(audit: Audit) -> list[Case]:
    """For JUnit. A gate on the earlier audit names the images behind it."""
    cases = []
    for gate in audit.figures["gates"]:
        key, broken = gate["require"], []
        if key.startswith("against.") and "against" in audit.figures:
            change = key.split(".")[2] if key.startswith("against.changes.") else "unchanged"
            rows = audit.table("newly_wrong").fillna({"file": "", "how": ""})
            broken = [
                f"{row.file or f'image {row.source}'}{f' ({row.how})' * bool(row.how)}: expected {row.label_name}, "
                f"got {row.prediction_name}"
                for row in rows[rows.change == change].head(_MOST_NAMED).itertuples()
            ]
        cases.append(Case("audit", "gates", key, None if gate["passed"] else gate["message"], broken))
    return cases


def _require_named(gates: list[Gate], known: Mapping[str, Collection[str]]) -> None:
    for kind, name in (name_in(gate.key) for gate in gates):
        if kind in known:
            require_choice(f"A name under {kind} in a gate", name, known[kind])


def _measured(subject: Subject, folder: Path, outputs: Outputs, earlier: Earlier | None) -> dict[str, Any]:
    """Take every step, in order. Returns the content of audit.json, but for its gates."""
    for text in subject.warnings + subject.notes:
        warnings.warn(text, stacklevel=3)
    with progress("Auditing", count_steps(subject), "steps") as bar:
        steps = Steps(folder, subject, bar)
        measures = Measures(subject, steps, outputs)
        measures.accuracy()
        failures, errors = measures.mildest_failures(), measures.risk()
        measures.watched(errors)
        measures.slices()
        measures.weak_spots()
        measures.labels()
        monitor, profiles = measures.detectors()
        measures.slips(monitor)
        if subject.unfamiliar:
            measures.strangers(monitor, subject.unfamiliar)
        if earlier:
            measures.against(earlier)
        notes = subject.notes + measures.suite(failures, profiles)
    if steps.kept:
        print(f"Kept from an earlier audit: {', '.join(steps.kept)}.", file=sys.stderr)
    outputs.write("figures", measures.figures.table())
    facts: dict[str, Any] = {"model": subject.dataset.model_name, "test": subject.dataset.name}
    facts["warnings"] = subject.warnings
    facts["untested"] = measures.untested()
    facts |= {"compared_with": earlier.dataset.model_name} if earlier else {}
    return measures.figures.document() | facts | {"notes": notes, "fallback": errors.fallback_}
