"""What an audit measures. Nearly all follows from one table of outcomes, with a row for each image, changed or not."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows, batches, end_to_end, evenly
from neuroprofile.audit.comparison import Earlier, class_differences, differences, slice_differences
from neuroprofile.audit.figures import Figures
from neuroprofile.audit.inputs import Subject, from_each_class
from neuroprofile.audit.slices import traits
from neuroprofile.audit.steps import Arrays, Steps
from neuroprofile.changes.copies import Copies, in_words
from neuroprofile.changes.kinds import AS_GIVEN
from neuroprofile.changes.search import Failures, search
from neuroprofile.changes.suite import Suite
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.detectors.error_model.encoding import Embedding
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.detectors.histograms import ProfileModel, distance_of, distance_table
from neuroprofile.detectors.log_odds import error_log_odds
from neuroprofile.detectors.monitor import Monitor
from neuroprofile.display import thumbnail
from neuroprofile.images.synthetic import tuning_set, tuning_size
from neuroprofile.serving.watch import WINDOW, Watch, replayed
from neuroprofile.stats import acceptance, robustness, slices
from neuroprofile.stats.acceptance import FEWEST_OF_A_KIND
from neuroprofile.stats.detection import contest
from neuroprofile.stats.estimates import Estimate, share
from neuroprofile.stats.label_noise import doubtful_labels
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.storage.folder import Outputs
from neuroprofile.trace import Trace

_MOST_FITTED_ON, _FEWEST_PER_CLASS, _IN_A_GALLERY = 5000, 4, 6
_TO_LEARN_FROM = 0.7  # the monitor's share of the images fitted on, where there are no training images
_TO_TUNE_ON, _FEWEST_TO_TUNE, _MOST_TO_TUNE_ON = 0.3, 100, 600  # of those that are then left to calibrate on
_LOGITS_IN_A_BATCH = 2**19  # 4 MB in float64, which stays in the processor's cache
_TOO_FEW = f"The monitor needs {_FEWEST_PER_CLASS} images of a class to learn from, on average. Give more with --train."
_TOO_FEW_IN_A_CLASS = f"It takes {robustness.FEWEST_IN_A_CLASS} test images of a class."
_TOO_FEW_ERRORS = f"It takes {FEWEST_OF_A_KIND} wrong and as many right predictions."
_NONE_IN_A_SLICE = "There is no threshold, or the slice has no such images."
_NONE_RIGHT = "The model gets no test image right."
_NO_STRANGERS = f"It takes {FEWEST_OF_A_KIND} unfamiliar images."


def count_steps(subject: Subject) -> int:
    return 4 + 2 * len(subject.families) + bool(subject.train) + 2 * bool(subject.unfamiliar)


class Measures:
    """Traces the test images and their copies once. Each method then adds to `figures`, and keeps its tables.

    The copies depend on the seed and not on the model, so that another model can meet exactly the same ones.
    """

    def __init__(self, subject: Subject, steps: Steps, outputs: Outputs) -> None:
        self.subject, self._steps, self._keep, self._outputs = subject, steps, outputs.write, outputs
        test, train, self.figures = subject.test, subject.train, Figures()
        self._sets = {UNCHANGED: Copies.unchanged(test)}
        self._traces = {UNCHANGED: steps.trace(UNCHANGED, None, test.images)}
        for name, family in subject.families.items():
            seed, count = subject.seed(f"copies {name}"), subject.sizes.copies
            self._sets[name] = Copies.drawn(test, family, count, subject.fill, seed, subject.stand_ins)
            self._traces[name] = steps.trace(name, family, self._sets[name].images)
        self._training = steps.trace("training", subject.hashes["train"], train.images) if train else None
        places = np.concatenate([copies.places for copies in self._sets.values()])
        self._pairs = Rows(test.images, places), end_to_end([each.images for each in self._sets.values()])
        fitted_share = min(0.5, _MOST_FITTED_ON / len(test))
        self._fitting = from_each_class(test.labels, fitted_share, subject.seed("parts"), subject.groups)
        self._right = self._traces[UNCHANGED].predictions == test.labels
        self.outcomes = pd.concat(map(self._outcomes_of, self._sets), ignore_index=True)
        self._unchanged = self.outcomes.head(len(test))

    def accuracy(self) -> None:
        """Unchanged and under change: by family, by strength and by class."""
        self.figures["accuracy"] = share(self._right, self.subject.groups)
        self._by_family = self._keep("changes", robustness.by_family(self.outcomes))
        for name in ("accuracy", "drop"):
            self.figures.add(self._by_family, f"changes.{{change}}.{name}", name)
        self._keep("strengths", robustness.by_strength(self.outcomes))
        by_class = self._keep_rows("classes", robustness.by_class(self.outcomes))
        names = self.subject.dataset.class_names
        counts = np.bincount(self.subject.test.labels, minlength=len(names)).tolist()
        for name, count in zip(names, counts, strict=True):
            self.figures["classes", name, "accuracy"] = Estimate(left_out=_TOO_FEW_IN_A_CLASS)
            self.figures.counts["classes", name] = count
        self.figures.add(by_class, "classes.{class_name}.accuracy", "accuracy")
        # `by_class` leaves out small classes, but one of those may be the worst.
        accuracies = [share(rows.right, rows.group) for _, rows in self._unchanged.groupby("label")]
        every_class = pd.DataFrame([each.columns("accuracy") for each in accuracies])
        self.figures.add_worst(every_class, "worst_class", "accuracy")
        wrong = self._unchanged[~self._right].sort_values("doubt", kind="stable")
        sure = wrong[wrong.confidence >= acceptance.CONFIDENT]
        self._keep_rows("confident_errors", sure[["source", "file", "label", "prediction", "confidence"]])
        self._keep_gallery("surest_errors", sure.head(_IN_A_GALLERY))

    def mildest_failures(self) -> dict[str, Failures]:
        """The worst case, for some of the images that the model gets right."""
        subject = self.subject
        shuffled = np.random.default_rng(subject.seed("searched")).permutation(len(subject.test))
        places = np.sort(shuffled[self._right[shuffled]][: subject.sizes.search_size])
        found = {name: self._search(name, places) for name in self._by_family.change}
        for name in subject.families:
            rate = share(found[name].failed, subject.groups[places], otherwise=_NONE_RIGHT)
            self.figures[f"changes.{name}.failure_rate"] = rate
        tables = [x.table.assign(change=name, how=in_words(x.table, x.family)) for name, x in found.items()]
        failures = pd.concat(tables, ignore_index=True)
        failures.insert(1, "file", subject.names("test", failures.source.to_numpy())["file"])
        self._keep_rows("failures", failures)
        mildest = robustness.mildest(failures, self._unchanged.set_index("source").confidence)
        before = end_to_end([each.origin.images for each in found.values()])
        after = end_to_end([each.images for each in found.values()])
        self._keep_gallery("mildest", failures.loc[mildest], before, after)
        return found

    def risk(self) -> ErrorModel:
        """An error model learns from part of the images and their copies, and is judged on the rest."""
        errors = self._keep("errors", self._error_model())
        is_judged, parts = ~self.outcomes.fitted_on, []
        for name, copies in self._sets.items():
            rows = np.flatnonzero(~self._fitting[copies.places])
            parts.append((Rows(copies.images, rows), self._traces[name][rows]))
        self._errors = errors
        weighed = self._weighed("risks", [*self._sets], parts)
        self.outcomes.loc[is_judged, ["risk", "unfamiliarity"]] = weighed["scores"]
        n_unchanged = (~self._fitting).sum()
        self._logits[~self._fitting] = weighed["logits"][:n_unchanged]
        self._logits_of_copies = weighed["logits"][n_unchanged:].copy()
        del parts, weighed  # each holds the logits of most test images
        judged = self.outcomes[is_judged]
        aurocs = self._keep("aurocs", acceptance.aurocs(judged, seed=self.subject.seed("bootstrap")))
        for name in ("auroc", "confidence_auroc", "changed_auroc", "changed_confidence_auroc"):
            self.figures["errors", name] = Estimate(left_out=_TOO_FEW_ERRORS)
        kind = aurocs.images.map({"unchanged": "", "changed": "changed_"})
        score = aurocs.score.map({"risk": "", "confidence": "confidence_"})
        self.figures.add(aurocs.assign(kind=kind, score=score), "errors.{kind}{score}auroc", "auroc")
        with warnings.catch_warnings(action="ignore"):  # a threshold that cannot be shown gets no row
            self._limits = {each: errors.threshold(max_error=each) for each in acceptance.MAX_ERRORS}
        self._max_error = 0.02 if self._limits[0.02] else 0.05
        self._keep("thresholds", acceptance.thresholds(judged, self._unchanged[self._fitting], self._limits))
        self._keep("acceptance", acceptance.curves(judged))
        self._keep("calibration", acceptance.calibration(judged))
        return errors

    def watched(self, errors: ErrorModel) -> None:
        """Each family's copies as a stream that follows unchanged images: the fixed threshold, and a watch."""
        seed = self.subject.seed("streams")
        judged = self.outcomes[~self.outcomes.fitted_on].sample(frac=1, random_state=seed)
        tested = np.isin(range(self.subject.dataset.n_classes), self.subject.test.labels)
        judged = judged.assign(risk=judged.risk.where(tested[judged.prediction]))
        usual, table = judged[judged.change == UNCHANGED], []
        for name in (UNCHANGED, *self._by_family.change) if self._limits[self._max_error] else ():
            if (stream := judged[judged.change == name]).empty:
                continue
            watch = Watch(errors.held_out_, self._max_error, tested, pd.DataFrame)
            accepted, rung = replayed(watch, usual.head(WINDOW * (name != UNCHANGED)), stream)
            fixed = stream.risk <= self._limits[self._max_error]
            shares = [x for taken in (fixed, accepted) for x in (taken.mean(), (~stream.right[taken]).mean())]
            table.append((self._max_error, name, len(stream), *shares, rung))
        columns = ["max_error", "change", "n", "fixed_accepted", "fixed_wrong", "accepted", "wrong"]
        streams = pd.DataFrame(table, columns=[*columns, "alarm_after"])
        self._keep("watch", streams.astype({"alarm_after": "Int64"}))

    def slices(self) -> None:
        """Those that the user named, at the threshold for 2% errors, or else for 5%."""
        if len(self.subject.slices):
            table = slices.by_slice(self.outcomes, self.subject.slices, self._limits[self._max_error])
            self._keep("slices", table.assign(max_error=self._max_error))
            for name in slices.MEASURES:
                self.figures.add(table, f"slices.{{column}}.{{slice}}.{name}", name, _NONE_IN_A_SLICE)
            self.figures.counts |= {("slices", row.column, row.slice): row.n for row in table.itertuples()}
            self.figures.add_worst(table, "worst_slice", "accuracy")

    def weak_spots(self) -> None:
        """Found on half of the images, and confirmed on the other half."""
        subject, seed = self.subject, self.subject.seed("spots")
        profiles = self._traces[UNCHANGED].activations
        finding = from_each_class(subject.test.labels, 0.5, seed, subject.groups)
        embedding = Embedding.fit(profiles[evenly(range(len(profiles)), 500)], seed)
        embedded = np.vstack([embedding.of(profiles[part]) for part in batches(profiles.shape)])
        seen = traits(subject.test, subject.picture_sizes, subject.dataset)
        masks = slices.candidates(seen, embedded, finding, seed)
        spots, members = slices.weak_spots(self._unchanged, [*masks], finding)
        self._keep("weak_spots", spots)
        parts = [self._unchanged[mask].assign(spot=k) for k, mask in enumerate(members, 1)]
        rows = pd.concat(parts or [self._unchanged.head(0).assign(spot=0)])
        self._keep_rows("weak_spot_images", rows[["spot", "source", "file", "label", "prediction", "right"]])
        for k, own in rows[~rows.right].groupby("spot"):
            self._keep_gallery(f"weak_spot_{k}", own.loc[evenly(own.index, _IN_A_GALLERY)])

    def labels(self) -> None:
        """All test images, those with the most doubtful labels first."""
        doubts = doubtful_labels(self._logits, self.subject.test.labels)
        rows = self._unchanged[["source", "file", "label"]].join(doubts)
        rows = rows.sort_values("suspicion", ascending=False, kind="stable")
        self._keep_rows("doubtful_labels", rows)
        shown = rows[rows.suspicion > 0.5].head(2 * _IN_A_GALLERY)
        self._keep_gallery("most_doubtful", shown.assign(prediction=shown.likelier, how=""))

    def detectors(self) -> tuple[Monitor | None, ProfileModel | None]:
        """They learn from the training images, or else from most of those fitted on. None where these are too few."""
        subject, own, held_out = self.subject, self._traces[UNCHANGED], np.flatnonzero(self._fitting)
        test, fewest = subject.test, _FEWEST_PER_CLASS * len(set(subject.test.labels))

        def parted(rows: np.ndarray, share: float, use: str) -> tuple[np.ndarray, np.ndarray]:
            chosen = from_each_class(test.labels[rows], share, subject.seed(use), subject.groups[rows])
            return rows[chosen], rows[~chosen]

        if subject.train and self._training and len(subject.train) >= fewest:
            trace, labels = self._training, subject.train.labels
        else:
            learning, held_out = parted(held_out, _TO_LEARN_FROM, "calibration")
            trace, labels = own[learning], test.labels[learning]
        if len(labels) < fewest:
            return None, None
        monitor = Monitor(seed=subject.seed("monitor")).fit(trace, labels)
        most = min(_MOST_TO_TUNE_ON, tuning_size(subject.dataset.shape))
        tuning, rest = parted(held_out, min(_TO_TUNE_ON, most / max(1, len(held_out))), "tuning")
        if self._right[tuning].sum() >= _FEWEST_TO_TUNE and len(rest) >= len(tuning):
            held_out, examples = rest, tuning_set(test[tuning], monitor.seed)
            self._steps.bar.total += 2
            traced = self._steps.trace("monitor tuning", tuning.tolist(), examples.images)
            monitor.learn(examples, traced, self._in_views("monitor tuning", examples.images, traced))
        with warnings.catch_warnings(action="ignore"):  # the page names the classes that are pooled
            monitor.calibrate(own[held_out], viewed=self._logits[held_out])
        profiles, ordinary = None, ~self._fitting & self._right
        if (right := trace.predictions == labels).any():
            profiles = ProfileModel().fit(trace[right].activations, labels[right])
            rows = np.flatnonzero(ordinary)
            parts = [rows[batch] for batch in batches((len(rows), subject.dataset.n_classes))] or [rows]
            tables = [distance_table(profiles, own[part], "test", test[part]) for part in parts]
            self._keep("real_distances", pd.concat(tables))
        return self._keep("monitor", monitor), self._keep("profiles", profiles)

    def slips(self, monitor: Monitor | None) -> None:
        """The failures that are confident, have a low risk, and look ordinary inside."""
        judged, scores = ~self.outcomes.fitted_on, np.full((2, len(self.outcomes)), np.nan)
        if monitor:
            scores[:, judged] = np.hstack(
                [monitor.assess(*batch) for batch in self._judged_batches(self._sets)]
            )
        self.outcomes["p_value"], self._novelty = scores
        risk_limit = self._limits[0.02] or self._limits[0.05] or 0.5
        slips = acceptance.slipping(self.outcomes[judged], risk_limit, FALSE_ALARM_RATE)
        checks = ["confident", "low_risk", "unflagged"]
        passing = slips.assign(failures=True).groupby("images", sort=False)[["failures", *checks]].sum()
        self._keep("slipping", passing.assign(risk_limit=risk_limit).reset_index())
        slipped = slips[slips.unflagged].sort_values("doubt", kind="stable").drop(columns=checks)
        self._keep_rows("slipped", slipped)
        shown = slipped[slipped.was_right].drop_duplicates("source").head(_IN_A_GALLERY)
        self._keep_gallery("slipped_most", shown)
        self._keep_rows("outcomes", self.outcomes)

    def strangers(self, monitor: Monitor | None, unfamiliar: Split) -> None:
        """How well the monitor, its novelty alone, and low confidence tell images of no class from test images."""
        trace = self._steps.trace("unfamiliar", self.subject.hashes["unfamiliar"], unfamiliar.images)
        if len(trace) < FEWEST_OF_A_KIND or not monitor:
            reason = _NO_STRANGERS if len(trace) < FEWEST_OF_A_KIND else _TOO_FEW
            for name in ("auroc", "monitor_auroc", "confidence_auroc", "flagged"):
                self.figures[f"novelty.{name}"] = Estimate(left_out=reason)
            return
        viewed = self._in_views("unfamiliar", unfamiliar.images, trace)
        p_values, novelty = monitor.assess(trace, viewed)
        others = pd.DataFrame(self.subject.names("unfamiliar", unfamiliar.rows))
        others = others.assign(
            set="unfamiliar", novelty=novelty, doubt=error_log_odds(trace.logits), p_value=p_values
        )
        own = self.outcomes.assign(set="test", novelty=self._novelty).iloc[np.flatnonzero(~self._fitting)]
        scores = self._keep("novelties", pd.concat([own[others.columns], others]))
        groups = np.append(own.group, len(self.outcomes) + np.arange(len(others)))
        usual = np.concatenate([monitor.score(*batch) for batch in self._judged_batches([UNCHANGED])])
        scores["monitor"], scores["confidence"] = np.append(usual, monitor.score(trace, viewed)), scores.doubt
        keys = {"monitor": "monitor_auroc", "novelty": "auroc", "confidence": "confidence_auroc"}
        rules: Any = {"negatives": {"unfamiliar": "test"}, "reference": "monitor", "mean_of": []}
        seed = self.subject.seed("bootstrap")
        table = contest(scores.assign(source=groups), detectors=[*keys], seed=seed, **rules)
        table["key"] = "novelty." + table.detector.map(keys)
        self.figures.add(self._keep("strangers", table), "", "auroc")
        why_not, flagged = why_no_flags(monitor), share(p_values <= FALSE_ALARM_RATE)
        self.figures["novelty.flagged"] = Estimate(left_out=why_not) if why_not else flagged

    def against(self, earlier: Earlier) -> None:
        """Answer by answer, so that only the images on which the two models disagree widen the intervals."""
        paired = earlier.paired(self.outcomes)
        self.figures.add(self._keep("against", differences(paired)), "", "difference")
        falls = self._keep_rows("against_classes", class_differences(paired))
        self.figures.add_worst(falls, "against.worst_class", "difference")
        if len(self.subject.slices):
            falls = self._keep("against_slices", slice_differences(paired, self.subject.slices))
            self.figures.add(falls, "against.slices.{column}.{slice}.accuracy", "difference")
            self.figures.add_worst(falls, "against.worst_slice", "difference")
        newly_wrong, unchanged = paired.earlier_right & ~paired.right, paired.change == UNCHANGED
        self.figures["against.newly_wrong"] = share(newly_wrong[unchanged], paired.group[unchanged])
        broken = paired[newly_wrong].sort_values(["images", "doubt"], ascending=[False, True])
        broken = broken[["change", "how", "source", "file", "label", "prediction", "confidence"]]
        self._keep_rows("newly_wrong", broken)
        shown = broken.drop_duplicates("source").head(_IN_A_GALLERY)
        self._keep_gallery("newly_wrong_most", shown)

    def suite(self, found: dict[str, Failures], profiles: ProfileModel | None) -> list[str]:
        """The searched failures, for `neuroprofile replay`. Returns a warning if they are too many to keep."""
        images = end_to_end([each.images for each in found.values()])
        trace = self._steps.trace("failures", [self._steps.keys[f"{name} search"] for name in found], images)
        distances = distance_of(profiles, trace) if profiles else np.full(len(trace), np.nan)
        by_family = np.split(distances, np.cumsum([len(each.table) for each in found.values()]))
        files = self.subject.files["test"]
        suite = Suite.collect(found, dict(zip(found, by_family, strict=False)), self.subject.dataset, files)
        suite = suite.confirmed(trace.logits)
        if (kept := len(self._keep("suite", suite.held()))) < len(suite):
            return [f"These images are large, so suite.npz keeps {kept:,} of {len(suite):,} failures."]
        return []

    def untested(self) -> dict[str, list[str]]:
        """The names of the classes, and of the slices, that have no test image."""
        subject = self.subject
        names = subject.dataset.class_names
        # The outputs before the first label, such as a background, are no classes of the test set.
        first_class = max(0, subject.settings.label_offset or 0)
        classes = np.setdiff1d(range(first_class, len(names)), subject.test.labels)
        tested = subject.slices.reindex(subject.test.rows)
        empty_slices = []
        for column, values in subject.slices.items():
            empty_slices += [f"{column}.{value}" for value in sorted(set(values) - set(tested[column]))]
        return {"classes": [names[k] for k in classes], "slices": empty_slices}

    def _judged_batches(self, names: Iterable[str]) -> Iterator[tuple[Trace, np.ndarray]]:
        """The trace and the averaged logits of the images that nothing was fitted on, in the order of `outcomes`."""
        n_copies = 0
        for name in names:
            rows = np.flatnonzero(~self._fitting[self._sets[name].places])
            for batch in batches((len(rows), self.subject.dataset.n_classes), _LOGITS_IN_A_BATCH):
                if name == UNCHANGED:
                    yield self._traces[name][rows[batch]], self._logits[rows[batch]]
                else:
                    yield self._traces[name][rows[batch]], self._logits_of_copies[n_copies:][batch]
            n_copies += 0 if name == UNCHANGED else len(rows)

    def _outcomes_of(self, name: str) -> pd.DataFrame:
        (places, _, changes, _), trace, test = self._sets[name], self._traces[name], self.subject.test
        # In batches, since the softmax makes several float64 copies of the logits.
        parts = list(batches(trace.logits.shape, _LOGITS_IN_A_BATCH))
        return pd.DataFrame({"change": name, **self.subject.names("test", test.rows[places])}).assign(
            group=self.subject.groups[places],
            label=test.labels[places],
            prediction=trace.predictions,
            right=trace.predictions == test.labels[places],
            confidence=np.concatenate([trace[part].probabilities.max(axis=1) for part in parts]),
            strength=changes.strength,
            how="" if name == UNCHANGED else in_words(changes, self.subject.families[name]),
            was_right=self._right[places],
            images=UNCHANGED if name == UNCHANGED else "changed",
            fitted_on=self._fitting[places],
            doubt=np.concatenate([error_log_odds(trace.logits[part]) for part in parts]),
        )

    def _search(self, name: str, places: np.ndarray) -> Failures:
        subject, family, tried = self.subject, self.subject.families[name], self.subject.test[places]
        options = {"fill": subject.fill, "approximate": name in subject.approximate, "keep_images": False}

        def walk() -> Arrays:
            logits = self._traces[UNCHANGED].logits[places]
            found = search(subject.net, tried, family, logits=logits, **options)
            return {"failed": found.failed, "steps": found.steps, "predictions": found.table.prediction}

        arrays = self._steps.arrays(f"{name} search", (family, options, places.tolist()), walk)
        return Failures.of(family, tried, fill=subject.fill, **arrays)

    def _error_model(self) -> ErrorModel:
        """It learns from the copies that are traced already, so that its own cost few passes."""
        subject, held = self.subject, self.subject.test[self._fitting]
        train = (subject.train.images, subject.train.labels.tolist()) if subject.train else None
        options = {"views": subject.settings.views, "size": subject.sizes.errors_size}

        def write(folder: Path) -> None:
            traced, renumbered = {}, np.cumsum(self._fitting) - 1
            for name, copies in self._sets.items():
                own = copies._replace(places=renumbered[copies.places], trace=self._traces[name])
                traced[name] = own.some(np.flatnonzero(self._fitting[copies.places]))
            seed = subject.seed("errors")
            model = ErrorModel(subject.net, changes=subject.families, fill=subject.fill, seed=seed, **options)
            known: Any = {"traced": traced, "train_trace": self._training}
            examples, training = model.examples(held.images, held.labels, train=train, **known)
            examples.groups = pd.factorize(subject.groups[self._fitting])[0]
            model.learn(examples, training).save(folder / "errors.npz")
            seen = [examples.encoding(view).logits[: len(held)] for view in (AS_GIVEN, *model.views_)]
            np.save(folder / "logits.npy", np.mean(seen, axis=0))

        sources = [self._steps.keys.get(name) for name in (*self._sets, "training")]
        folder = self._steps.folder("error model", (options, sources, train and train[1]), write)
        self._logits = np.empty(self._traces[UNCHANGED].logits.shape, np.float32)  # averaged over the views
        self._logits[self._fitting] = np.load(folder / "logits.npy")
        return ErrorModel.load(folder / "errors.npz", subject.net)

    def _weighed(self, step: str, traced_in: list[str], parts: Sequence[tuple[Array, Trace]]) -> Arrays:
        """The risks and unfamiliarities of images that those steps traced, and their logits averaged over the views."""

        def score_batch() -> Arrays:
            n_images = sum(len(images) for images, _ in parts)
            scores = np.empty((n_images, 2))
            logits = np.empty((n_images, self.subject.dataset.n_classes), np.float32)
            done = 0
            for images, trace in parts:
                for batch in trace.signature.batches(images.shape):
                    evidence, mean_logits, _ = self._errors.score_batch(images[batch], trace[batch])
                    rows = slice(done + batch.start, done + batch.stop)
                    scores[rows] = np.column_stack([evidence.risks, evidence.unfamiliarity])
                    logits[rows] = mean_logits
                done += len(images)
            return {"scores": scores, "logits": logits}

        given = [self._steps.keys[name] for name in ("error model", *traced_in)]
        return self._steps.arrays(step, given, score_batch)

    def _in_views(self, step: str, images: Array, trace: Trace) -> np.ndarray:
        return self._weighed(f"{step} in views", [step], [(images, trace)])["logits"]

    def _keep_rows(self, name: str, rows: pd.DataFrame) -> pd.DataFrame:
        """With the name of each class beside its number."""
        rows, names = rows.copy(), dict(enumerate(self.subject.dataset.class_names))
        for column in rows.columns.intersection(["class", "taken_for", "label", "prediction", "likelier"]):
            rows.insert(rows.columns.get_loc(column) + 1, f"{column}_name", rows[column].map(names))
        return self._keep(name, rows)

    def _keep_gallery(self, name: str, cases: pd.DataFrame, *images: Array) -> None:
        """A few rows, and the pictures that their index names, before and after the change."""
        if len(cases):
            rows, values = cases.index.to_numpy(), self.subject.dataset.values[:2]
            pictures = [[thumbnail(image, values) for image in each[rows]] for each in images or self._pairs]
            self._outputs.write_array(f"figures/{name}", np.array(pictures))
            self._keep_rows(name, cases)


def why_no_flags(monitor: Monitor | None) -> str | None:
    if monitor is None or monitor.calibration_ is None:
        return _TOO_FEW
    if 1 / (1 + len(monitor.calibration_.scores)) > FALSE_ALARM_RATE:
        return "There are too few held-out images for the monitor to flag anything at 5% false alarms."
    return None
