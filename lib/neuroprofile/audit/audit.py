"""A finished audit, at work on new images."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array
from neuroprofile.audit.comparison import design_of
from neuroprofile.audit.gates import Figures, Gate, why_not_asked_for
from neuroprofile.audit.inputs import AuditSettings, Subject
from neuroprofile.checks import require_number
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.display import Summarised, printable, thumbnail
from neuroprofile.files import PathLike
from neuroprofile.junit import Case
from neuroprofile.runs.execution import Kernel
from neuroprofile.runs.folder import Run
from neuroprofile.runs.inputs import write_model
from neuroprofile.runs.manifest import AUDIT, Manifest, locked, recover, source_file
from neuroprofile.runs.scoring import Scorer, deafness
from neuroprofile.runs.settings import Values, changed
from neuroprofile.study.stage import Stage


class Audit(Summarised):
    """Made by `Audit.load`. `figures` is the content of audit.json."""

    def __init__(self, scorer: Scorer, figures: dict[str, Any]) -> None:
        self._scorer, self.figures, self._one_call_at_a_time = scorer, figures, threading.Lock()

    @classmethod
    def load(cls, folder: PathLike, *, trust: bool = False, model: Any = None) -> Self:
        """Read all that `score` needs. `model` is the audited model, or its name, if it is no longer where it was."""
        run = finished_audit(folder, trust=trust)
        return cls(Scorer(run, model), run.facts("audit"))

    def score(self, images: Any, *, false_alarm_rate: float = FALSE_ALARM_RATE) -> pd.DataFrame:
        """The table of `neuroprofile score`, with a row for each image. Any thread may call it.

        `images` is an array of one image or of many, a Pillow picture, a path, or a list of those.
        """
        require_number("false_alarm_rate", false_alarm_rate, above=0, at_most=1)
        # A framework spreads one call over the cores, so taking turns costs little.
        with self._one_call_at_a_time:
            data = self._scorer.inputs(images)
            monitor, titles = self._scorer.monitor, self._scorer.dataset.titles
            deaf = deafness(monitor, false_alarm_rate, titles) if monitor else ()
            for caution in filter(None, [self._scorer.scale_caution(data), *deaf]):
                warnings.warn(caution, stacklevel=2)
            tables = self._scorer.tables(data, false_alarm_rate, self._scorer.tally())
            return pd.concat(tables, ignore_index=True)

    def threshold(self, *, max_error: float = 0.02) -> float:
        """Accept predictions whose risk is at most this. See `ErrorModel.threshold`."""
        assert self._scorer.errors, "every audit has an error model"
        return self._scorer.errors.threshold(max_error=max_error)

    def _summary(self) -> dict[str, str]:
        figures = self.figures
        return {"model": figures["model"], "test": figures["test"], "accuracy": f"{figures['accuracy']:.1%}"}


_MOST_NAMED = 200  # newly broken images in a JUnit failure
# The audit's matrices are small, and OpenBLAS's idle threads spin against the framework's and scikit-learn's.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", "1")}


def run_audit(folder: Path, settings: Values, *, trust: bool, say: Callable[[str], None]) -> list[Case]:
    """Returns a case for each gate."""
    folder = folder.absolute()
    recover(folder, AUDIT, say)
    Manifest(folder, AUDIT).require_ours()
    require_apart(folder, settings)
    if settings["against"]:
        finished_audit(settings["against"])
    for gate in map(Gate.parse, settings["require"]):
        if reason := why_not_asked_for(gate.key, settings):
            say(f"Warning: the gate {gate} will fail. {reason}")
    with locked(folder):
        Manifest(folder, AUDIT).save()
        kernel = Kernel(folder, sys.stderr, trust=trust, environment=_ENVIRONMENT)
        try:
            kernel.finish(AUDIT.first, settings)
        finally:
            kernel.stop()
        return _summed_up(Run(folder), say)


def _summed_up(audit: Run, say: Callable[[str], None]) -> list[Case]:
    document, worst = audit.facts("audit"), audit.table("changes").iloc[0]
    for warning in document["warnings"]:
        say(f"Warning: {printable(warning)}")
    say(
        f"Accuracy: {document['accuracy']:.1%}. Under the worst change, {worst.change}: {worst.accuracy:.1%}."
    )
    cases = []
    for gate in document["gates"]:
        say(f"Gate {gate['require']} {'passed' if gate['passed'] else 'FAILED'}: {gate['message']}")
        failure = None if gate["passed"] else gate["message"]
        cases.append(Case("audit", "gates", gate["require"], failure, _newly_broken(audit, gate["require"])))
    say(f"Report: {audit.folder / 'report.html'}")
    return cases


def _newly_broken(audit: Run, gate: str) -> list[str]:
    """The images behind a gate on the earlier audit."""
    if not (gate.startswith("against.") and audit.manifest.has("tables/newly_wrong.csv")):
        return []
    change = gate.split(".")[2] if gate.startswith("against.changes.") else "unchanged"
    rows, names = audit.table("newly_wrong").fillna({"file": "", "how": ""}), audit.dataset.class_names
    return [
        f"{row.file or f'image {row.source}'}{f' ({row.how})' * bool(row.how)}: expected {names[row.label]}, "
        f"got {names[row.prediction]}"
        for row in rows[rows.change == change].head(_MOST_NAMED).itertuples()
    ]


INPUTS = ("model", "test", "train", "unfamiliar", "against")


def input_paths(settings: Values) -> list[Path]:
    return [path for name in INPUTS if settings[name] and (path := source_file(name, settings[name]))]


def require_apart(folder: Path, settings: Values) -> None:
    Manifest(folder, AUDIT).require_apart(input_paths(settings))


def finished_audit(folder: PathLike, *, trust: bool = False) -> Run:
    audit = Run(folder, trust=trust, kind=AUDIT)
    audit.require()
    return audit


class AuditStage(Stage):
    """Its settings are those of the parameters cell alone: the folder remembers none for it."""

    kind, usual_folder = AUDIT, "audit"

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        super().__init__(AUDIT.first, namespace)
        if not self.manifest.path.exists():
            self.manifest.save()  # which claims the folder before any step writes to it

    def save_subject(self, name: str, subject: Subject) -> None:
        """Keep the model, or what finds it again, and what a later audit must match to be compared with this."""
        net = subject.net
        write_model(self, name, net, subject.dataset)
        layers = list(net.trace(subject.test.images[:0]).layers)
        self.outputs.write(
            "traces/network", {"layer": net.layer, "layers": layers, "identity": net.identity()}
        )
        self.outputs.write("data/design", design_of(self, subject))
        self._saved.add(name)

    def save_rows(self, name: str, rows: pd.DataFrame | None) -> pd.DataFrame | None:
        """Keep a table with the name of each class beside its number."""
        if rows is not None:
            names = dict(enumerate(self.dataset.class_names))
            rows = rows.copy()
            for column in rows.columns.intersection(["class", "taken_for", "label", "prediction"]):
                rows.insert(rows.columns.get_loc(column) + 1, f"{column}_name", rows[column].map(names))
        return self.save(name, rows)

    def save_gallery(self, name: str, cases: pd.DataFrame | None, *images: Array) -> Any:
        """Keep a few rows, and for each its picture from every one of `images`."""
        if cases is None or cases.empty:
            return self.save(name, None)
        small = np.array(
            [[thumbnail(image, self.dataset.values[:2]) for image in each[:]] for each in images]
        )
        self.outputs.write_array(f"figures/{name}", small)
        return self.save(name, cases(self.save_rows(name, cases), small))

    def save_figures(self, name: str, figures: Figures, *, fallback: str | None) -> pd.DataFrame:
        """Write audit.json, with the verdict of each gate, and return those."""
        document = figures.document()
        gates = [Gate.parse(text).judged(document, vars(self.settings)) for text in self.settings.require]
        facts: dict[str, Any] = {
            "model": self.dataset.model_name,
            "test": self.dataset.name,
            "warnings": self.warnings,
        }
        if self.settings.against:
            facts["compared_with"] = Run(self.settings.against).dataset.model_name
        self.save(name, document | facts | {"fallback": fallback, "gates": gates})
        self.outputs.write("figures", figures.table())
        return pd.DataFrame(gates, columns=["require", "passed", "message"])

    def _adopt_parameters(self, namespace: Mapping[str, Any]) -> None:
        given = {name: namespace[name] for name in AuditSettings.model_fields if name in namespace}
        self.preset, self.requested = self.manifest.preset, changed({}, given, AuditSettings)
        self.settings = SimpleNamespace(**self.requested)
        require_apart(self.folder, self.requested)

    def _cautions(self, name: str, result: Any) -> list[str]:
        return []  # the page gives each in its own section

    def _report(self, manifest: Manifest) -> None:
        from neuroprofile.audit.page import write_page

        print(f"The page is {write_page(Run(self.folder))}.")
