"""`Audit`: making an audit, opening one, and putting it to work on new inputs.

An audit goes through three modules in turn: `request` checks the arguments, `preparation` loads and checks the model
and the inputs, and `pipeline` takes the measurements. `gates` then judges the figures, and `page` shows them.
"""

import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from neuroprofile.audit.comparison import EarlierAudit
from neuroprofile.audit.folder import RECORD, AuditFolder, AuditManifest
from neuroprofile.audit.origin import Origin
from neuroprofile.audit.pipeline import measure
from neuroprofile.audit.preparation import open_model, prepare
from neuroprofile.audit.request import Request
from neuroprofile.audit.settings import AuditSettings, require_parameters
from neuroprofile.audit.types import Inputs, LabelledInputs, Model
from neuroprofile.changes.families import Family
from neuroprofile.changes.kinds import kind_for
from neuroprofile.checks import missed_limits
from neuroprofile.data.dataset import IMAGES
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.display import Summarised
from neuroprofile.models.classifier import Classifier
from neuroprofile.models.opening import model_files
from neuroprofile.models.preprocessor import Preprocessor
from neuroprofile.rows.stored_traces import StoredTraces, TracePacker, as_trace
from neuroprofile.serving.export import export
from neuroprofile.serving.scoring import MAX_ERROR, Scorer
from neuroprofile.serving.sources import source_hashes
from neuroprofile.serving.watch.watch import SPOT_CHECK_RATE, Watch
from neuroprofile.storage.bundled import default_run_folder
from neuroprofile.storage.files import PathLike, digest
from neuroprofile.storage.folder import Outputs
from neuroprofile.storage.manifest import locked
from neuroprofile.trace import Trace


class Audit(Summarised):
    """Where a model breaks, and which of its predictions to accept. Made by `Audit.run`, `load` or `refit`.

    A notebook shows an audit as its page.

    Attributes:
        folder: has the page report.html, audit.json and the tables.
        figures: the content of audit.json.

    Example:
        >>> audit = Audit.run("mine.onnx", (test_images, test_labels), input_scale=1 / 255, changes=["blur"])
        >>> accuracy = audit.figures["accuracy"]
        >>> accepted = audit.watch(max_error=0.05).score(new_images).accepted
    """

    def __init__(self, results: AuditFolder, model: Model | None) -> None:
        self._results = results
        self._scorer = Scorer(results, model)
        self._model_name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self.folder = results.folder
        self.figures = results.facts("audit")

    @classmethod
    def run(
        cls,
        model: Model,
        test: LabelledInputs,
        *,
        train: LabelledInputs | None = None,
        unfamiliar: Inputs | None = None,
        out: PathLike | None = None,
        preprocess: Preprocessor | None = None,
        classes: Iterable[str] | PathLike | None = None,
        changes: Iterable[str] | Mapping[str, Family | None] | None = None,
        by: Iterable[str] = (),
        group: str | None = None,
        against: "PathLike | Audit | None" = None,
        require: Iterable[str] = (),
        trust: bool = False,
        **settings: Any,
    ) -> Self:
        """Audit a model in this process. The model is never trained or changed.

        Args:
            model: a `Classifier`, or anything that one takes: a Keras, PyTorch or transformers object, a model's path
                or name, or an object with a `trace` method.
            test: labelled images, texts or rows that it was not trained on: a path, a DataFrame, a data set object,
                or `(inputs, labels)`.
            train: its training inputs, likewise. They improve the monitor and the risk.
            unfamiliar: out-of-distribution inputs, which belong to none of its classes.
            out: the folder to write to, in which a killed audit resumes. By default a temporary one, which lasts as
                long as the result.
            preprocess: a `Preprocess`, which says how images become the model's input.
            classes: the names of the model's outputs in order, or a file of them.
            changes: the transformations, by default all built-in families for such inputs. Give their names or
                "file.py:function", or a dict of families by name, in which None stands for a built-in one.
            by: columns of the test set, each value of which is a slice with figures of its own.
            group: a column, such as the patient, whose inputs stay together and count as one.
            against: an earlier audit of the same inputs, or its folder.
            require: gates, such as "accuracy>=0.9". `passed` says whether all hold.
            trust: let the model, or a transformation, run code from its file.
            settings: any others of docs/settings.md, such as `search_size=20`.

        Example:
            >>> audit = Audit.run(net, (test_images, test_labels), changes=["noise"], require=["accuracy>=0.5"])
            >>> audit.passed
            True
        """
        if isinstance(against, Audit):
            against._results.require_unchanged()
            against = against.folder
        request = Request.checked(
            arguments={
                "model": model,
                "test": test,
                "train": train,
                "unfamiliar": unfamiliar,
                "against": against,
            },
            changes=changes,
            settings={"classes": classes, "require": require, "by": by or None, "group": group, **settings},
            preprocess=preprocess,
            trust=trust,
        )
        return cls._carried_out(request, out)

    @classmethod
    def from_traces(
        cls,
        trace: Trace | PathLike,
        labels: ArrayLike,
        *,
        train: tuple[Trace | PathLike, ArrayLike] | None = None,
        columns: pd.DataFrame | Mapping[str, ArrayLike] | None = None,
        **options: Any,
    ) -> Self:
        """Audit a model from its activations and logits alone. It needs no framework. See docs/traces.md.

        `score`, `watch` and `refit` then take a `Trace` in place of inputs. No transformation is tried.

        Args:
            trace: of labelled inputs that the model was not trained on, or an .npz file of one.
            labels: (inputs,), output indices or class names.
            train: the trace of the model's training inputs, and their labels.
            columns: further facts about each input, for `by` and `group` to name.
            options: those of `run` that need no model, such as `out`, `classes`, `require` and `against`.
                `unfamiliar` is a trace too.

        Example:
            >>> stored = Audit.from_traces(net.trace(test_images), test_labels)
            >>> risks = stored.score(net.trace(new_images)).risk
        """
        if options.get("changes"):
            raise ValueError(
                "Stored traces cannot be transformed. To test transformations, give the model to Audit.run."
            )
        trace = as_trace(trace)
        return cls.run(
            StoredTraces.model_for(TracePacker.of(trace)), (trace, labels, columns), train=train, **options
        )

    def refit(self, labelled: LabelledInputs, *, out: PathLike | None = None, **settings: Any) -> Self:
        """A new audit for another source of inputs, from a few hundred labelled ones. See docs/refit.md.

        The risk, its thresholds and what the watch takes for usual are fitted again. The model is not trained, no
        transformation is tried, and this audit is not changed.

        Args:
            labelled: a random sample of the new source, in any form that `run` takes as `test`.
            out: the folder to write to. By default a temporary one, which lasts as long as the result.
            settings: `by`, `group`, `require`, `test_size`, `seed`, `label_column`, `label_offset`, `image_shape`,
                `text_column`, `feature_columns` or `despite`, as for `run`.

        Warns:
            UserWarning: if the inputs do not look like a random sample, as when all were rejected.

        Example:
            >>> better = audit.refit((test_images, test_labels))
            >>> better.figures["refit"]["guaranteed"]
            True
        """
        scorer = self._scorer
        assert scorer.errors, "every audit has an error model"
        origin = Origin(
            results=self._results,
            figures=self.figures,
            net=scorer.net,
            errors=scorer.errors,
            tested=scorer.tested,
        )
        if out is not None:
            origin.require_other_folder(Path(out).expanduser())
        request = Request.checked(
            arguments={"model": scorer.net, "test": labelled, "train": None, "unfamiliar": None},
            changes=None,
            settings=origin.settings(settings),
            preprocess=None,
            trust=False,
            origin=origin,
        )
        audit = self._carried_out(request, out)
        if warning := audit.figures["refit"]["warning"]:
            warnings.warn(warning, stacklevel=2)
        return audit

    @classmethod
    def _carried_out(cls, request: Request, out: PathLike | None) -> Self:
        """The audit that `request` asks for, in the folder `out` or in a temporary one."""
        with ExitStack() as cleanup:
            if out is None:
                out = tempfile.mkdtemp(prefix="neuroprofile-audit-")
                cleanup.callback(shutil.rmtree, out, ignore_errors=True)
            manifest = AuditManifest.to_write(Path(out).expanduser().absolute(), request.files)
            # Our matrices are small, and OpenBLAS's idle threads would spin against the framework's.
            with (
                locked(manifest.folder),
                ThreadpoolController().select(internal_api="openblas").limit(limits=1),
            ):
                net = _write_audit(request, manifest)
                audit = cls(AuditFolder(manifest.folder), net)
            # A temporary folder now lasts as long as the audit.
            weakref.finalize(audit, cleanup.pop_all().close)
        return audit

    @classmethod
    def load(cls, folder: PathLike, *, trust: bool = False, model: Model | None = None) -> Self:
        """Open a finished audit, and read all that `score` needs.

        Args:
            folder: the audit's.
            trust: let the model run code from its file.
            model: the audited model or its name, if the folder holds no copy of it and cannot find it.

        Example:
            >>> Audit.load(audit.folder).figures == audit.figures
            True
        """
        return cls(AuditFolder(folder, trust=trust).require(), model)

    @staticmethod
    def arguments_in(namespace: Mapping[str, Any], *, besides: Collection[str] = ()) -> dict[str, Any]:
        """The arguments for `run` that a notebook's parameters cell, or `papermill -p`, has put in `globals()`.

        Args:
            namespace: the notebook's variables. Each that is named like a setting becomes an argument. `run_dir`
                becomes `out`, by default runs/audit, and `trust_model` becomes `trust`.
            besides: the arguments to leave out, because the caller passes them itself.

        Raises:
            ValueError: if papermill was given a name that is no setting.

        Example:
            >>> variables = {"model": "mine.onnx", "max_rotation": 15, "run_dir": "audits/first"}
            >>> Audit.arguments_in(variables, besides=["model"])
            {'max_rotation': 15, 'out': 'audits/first', 'trust': False}
        """
        require_parameters("audit", namespace, also=AuditSettings.model_fields)
        arguments = {name: namespace[name] for name in AuditSettings.model_fields if name in namespace}
        arguments["out"] = namespace.get("run_dir") or default_run_folder("audit")
        arguments["trust"] = namespace.get("trust_model") is True
        return {name: value for name, value in arguments.items() if name not in besides}

    @property
    def passed(self) -> bool:
        """Whether every gate held."""
        return all(gate["passed"] for gate in self.figures["gates"])

    def table(self, name: str) -> pd.DataFrame:
        """One of the folder's tables, such as "outcomes" or "changes". docs/audit.md lists them."""
        files = self._results.manifest.records[RECORD]["files"]
        names = [Path(file).stem for file in files if file.startswith("tables/")]
        if name not in names:
            raise ValueError(f"This audit has no table {name!r}. It has: {', '.join(names)}.")
        return self._results.table(name)

    def score(self, images: Inputs, *, false_alarm_rate: float = FALSE_ALARM_RATE) -> pd.DataFrame:
        """Predict and score new inputs, as `neuroprofile score` does. Any thread may call it.

        Args:
            images: an array of one image or of many, a Pillow picture, an upload's bytes or file, a path, a list of
                those, a data set object, or a DataFrame or Series that lists files. For text, a string, a list of
                them, a table or a `Path`. For rows, an array or a table. For stored traces, a `Trace`.
            false_alarm_rate: the column flagged marks the p-values up to this.

        Returns:
            A row for each input, with its prediction, confidence, risk and the monitor's scores. The index of a
            DataFrame or Series is kept.

        Example:
            >>> riskiest = audit.score(new_images).nlargest(5, "risk")
        """
        data = self._scorer.read(images, false_alarm_rate, partial(warnings.warn, stacklevel=3))
        scores = self._scorer.table(data.images, data.sources, false_alarm_rate)
        return scores if data.index is None else scores.set_axis(data.index)

    def watch(
        self,
        *,
        max_error: float = MAX_ERROR,
        on_alarm: Literal["reject", "adapt"] = "reject",
        spot_check_rate: float = SPOT_CHECK_RATE,
        max_missed: Mapping[str, float] | Mapping[int, float] | None = None,
        resume: PathLike | None = None,
        seed: int = 0,
    ) -> Watch:
        """A watch on one stream of inputs, which decides which predictions to accept. See docs/watch.md.

        Args:
            max_error: the target for the error rate among accepted predictions.
            on_alarm: what to do once the inputs have shifted. "reject" accepts nothing until the stream recovers or
                labels support a threshold. "adapt" guesses a threshold, and can miss the target by far.
            spot_check_rate: the share of the rows to mark as `spot_check`, for a person to label.
            max_missed: for some classes, the limit on the share of their members that is accepted as another class.
            resume: a file that `Watch.save` wrote, with this audit and these arguments.
            seed: seeds the choice of spot checks.

        Example:
            >>> accepted = audit.watch(max_error=0.1).score(new_images).accepted
        """
        return Watch(
            self._scorer.thresholds(max_error, max_missed),
            self._scorer.dataset.class_names,
            tested=self._scorer.tested,
            score=self.score,
            on_alarm=on_alarm,
            spot_check_rate=spot_check_rate,
            seed=seed,
            resume=resume,
        )

    def threshold(
        self, *, max_error: float = MAX_ERROR, max_missed: Mapping[Any, float] | None = None
    ) -> float:
        """The highest risk to accept, so that at most `max_error` of the accepted predictions are wrong.

        That holds only while inputs are like the test inputs. In production, use a `watch`.

        Args:
            max_error: the limit on the error rate among accepted predictions.
            max_missed: for some classes, by name or output index, the limit on the share of their true members that
                are accepted under another class, as in {"defect": 0.1}.
        """
        assert self._scorer.errors, "every audit has an error model"
        return self._scorer.errors.threshold(
            max_error=max_error, max_missed=max_missed, class_names=self._scorer.dataset.class_names
        )

    def export(
        self, path: PathLike, *, max_error: float = MAX_ERROR, max_missed: Mapping[Any, float] | None = None
    ) -> Path:
        """Write the model, its risk and the `threshold` for these limits as one ONNX file. See docs/serving.md.

        The file is written only if it gives the same results as `score`.
        """
        kind = self._results.dataset.kind
        if kind != IMAGES:
            raise ValueError(
                f"An audit of {kind} cannot be exported to ONNX. "
                "Serve the model through audit.watch() instead."
            )
        path = Path(path).expanduser()
        settings = self._results.manifest.records[RECORD]["settings"]
        inputs = [Path(settings[name]) for name in ("test", "train", "unfamiliar") if settings[name]]
        export(
            self._scorer,
            path,
            max_error=max_error,
            max_missed=missed_limits(max_missed, self._scorer.dataset.class_names),
            test=self._results.split("test"),
            audit_id=digest(self._results.file("errors.npz")),
            protected=[*inputs, *model_files(settings["model"], self._model_name)],
        )
        return path

    def _summary(self) -> dict[str, str]:
        figures = self.figures
        return {"model": figures["model"], "test": figures["test"], "accuracy": f"{figures['accuracy']:.1%}"}

    def _repr_html_(self) -> str:
        """The page in a frame, which keeps its styles and links apart from the notebook's."""
        try:
            page = (self.folder / "report.html").read_text(encoding="utf-8")
        except FileNotFoundError:  # the audit was killed while it drew the page
            from neuroprofile.audit.page import page_html

            page = page_html(self._results)
        self._results.require_unchanged()  # after reading, so that the page is certainly this audit's
        page = escape(page.replace("<head>", '<head><base href="about:srcdoc">', 1))
        return f'<iframe title="The audit" srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'


def _write_audit(request: Request, manifest: AuditManifest) -> Classifier:
    """Carry out an audit in the manifest's folder, which the caller has locked. Returns the model as it was read.

    The results wait in a side folder until all are there, so an earlier audit stays whole if this one fails.
    """
    folder = manifest.folder
    if not manifest.path.exists():
        manifest.save()  # which claims the folder before any step writes to it
    outputs = Outputs(folder, AuditManifest, RECORD)
    try:
        net = open_model(request)
        request = request.for_kind(kind_for(net))
        settings = vars(request.settings)
        subject = prepare(request, net, outputs)
        request.require_gates_on("classes", subject.dataset.class_names)
        if request.settings.by:
            slices = [
                f"{column}.{value}" for column, values in subject.slices.items() for value in values.unique()
            ]
            request.require_gates_on("slices", slices)
        # Hashing the files of a training set would take long, and nothing reads them later.
        file_hashes = source_hashes({name: settings[name] for name in ("model", "test")}, net.input_kind)
        # "test pictures" is the hash of the files that a listing names, and "test" that of a folder or a file itself.
        design = subject.design(files_hash=file_hashes.get("test pictures", file_hashes.get("test")))
        # A refit takes its model from its origin, which has opened it already.
        trusted = request.origin.results.needs_trust if request.origin else request.trust
        outputs.write("data/design", design | {"trusted": trusted})
        earlier = EarlierAudit(request.baseline, subject, design) if request.baseline else None

        for text in subject.warnings + subject.notes:
            warnings.warn(text, stacklevel=4)
        document = measure(subject, earlier, folder, outputs)
        document["gates"] = [gate.judged(document, request.asked_for) for gate in request.gates]
        outputs.write("audit", document)
        # Every record of a manifest has "after", a hash of the records that it builds on. An audit's builds on none.
        outputs.commit({"settings": settings, "sources": file_hashes, "after": manifest.before(RECORD)})
    finally:
        outputs.discard()

    from neuroprofile.audit.page import write_page  # here, since scoring needs no plotting library

    write_page(AuditFolder(folder))
    return subject.net
