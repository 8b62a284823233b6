"""A suite: failing images with all that is needed to try them on another model."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows, as_many_as_fit, batches, end_to_end, evenly, in_memory
from neuroprofile.changes.families import PARAMETERS, Change
from neuroprofile.changes.search import Failures
from neuroprofile.data.dataset import Dataset, Split, file_names
from neuroprofile.display import Summarised, printable
from neuroprofile.images.preprocess import Preprocess, preprocess_of
from neuroprofile.storage.archives import opened_archive, save_archive
from neuroprofile.storage.files import PathLike
from neuroprofile.storage.junit import Case
from neuroprofile.trace import Traceable, label_margin

FORMAT, FORMAT_VERSION = "neuroprofile suite", 3
CASE_COLUMNS = ["source", "family", "label", "prediction", *PARAMETERS, "strength", "distance"]
# The last digits of logits vary with the batch, so a failure by less than this might not fail again.
_CLEAR_MARGIN = 1e-4
_TOLERATED_LOSS = 0.05  # a model that is as good but not the same gets a few of the originals wrong


@dataclass(frozen=True, eq=False, repr=False)
class Suite(Summarised):
    """`images` (cases, height, width, channels) are framed, but unscaled; `cases` has a row for each.

    `originals` are the images before any change, once each and in the order of their rows.
    """

    images: Array
    cases: pd.DataFrame
    class_names: list[str]
    preprocess: Preprocess
    identity: str = ""  # of the model that failed, where known
    originals: Split | None = None

    @classmethod
    def collect(
        cls,
        found: Mapping[str, Failures],
        distances: Mapping[str, np.ndarray],
        dataset: Dataset,
        files: Sequence[str] | None = None,
    ) -> Self:
        """The failures of each named family, with their distances. `files` names the image of each source."""
        tables = [found[name].table.assign(family=name, distance=distances[name]) for name in found]
        cases = pd.concat(tables, ignore_index=True)
        cases["file"] = file_names(files, cases.source)
        rows, firsts = np.unique(cases.source, return_index=True)
        before = Rows(end_to_end([each.origin.images for each in found.values()]), firsts)
        originals = Split(before, cases.label.to_numpy(np.int64)[firsts], rows)
        images = end_to_end([each.images for each in found.values()])
        return cls(images, cases, dataset.class_names, preprocess_of(dataset), dataset.weights, originals)

    def confirmed(self, net: Traceable | np.ndarray) -> "Suite":
        """The cases that a network gets clearly wrong. Its logits, if known, may stand in for it."""
        logits = net if isinstance(net, np.ndarray) else self._logits(net, self.images)
        margins = label_margin(logits, self.cases.label.to_numpy(np.int64))
        return self._only(np.flatnonzero(margins < -_CLEAR_MARGIN))

    def held(self) -> "Suite":
        """With its images in memory. Of a family with too many for that, evenly spaced cases remain."""
        most = as_many_as_fit(self.images.shape[1:], len(self))
        families = self.cases.groupby("family").indices.values()
        fewer = self._only(np.array(sorted(row for rows in families for row in evenly(rows, most)), np.int64))
        return replace(fewer, images=in_memory(fewer.images))

    def replay(self, net: Traceable) -> pd.DataFrame:
        """The cases, with what `net` says now in "replayed", and "failed" where that is not the label."""
        replayed = self._logits(net, self.images).argmax(axis=1)
        return self.cases.assign(replayed=replayed, failed=replayed != self.cases.label)

    def originals_right(self, net: Traceable) -> np.ndarray | None:
        """A flag for each original. The suite's own model gets them all right. None if it has none."""
        if not self.originals:
            return None
        return self._logits(net, self.originals.images).argmax(axis=1) == self.originals.labels

    def save(self, path: PathLike) -> None:
        kinds = {"source": np.int64, "label": np.int64, "prediction": np.int64, "family": str}
        arrays: Any = {x: np.array(self.cases[x].tolist(), kinds.get(x, np.float64)) for x in CASE_COLUMNS}
        arrays |= {"images": np.asarray(self.images), "class_names": np.array(self.class_names)}
        arrays["preprocess"] = np.array(json.dumps(self.preprocess.departures()))
        arrays["identity"] = np.array(str(self.identity))
        arrays["files"] = np.array(list(self.cases.get("file", [""] * len(self))), str)
        if self.originals:
            arrays["originals"] = in_memory(self.originals.images)
        save_archive(path, FORMAT, FORMAT_VERSION, {**arrays, "input_scale": self.preprocess.scale})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with opened_archive(path, FORMAT, FORMAT_VERSION) as stored:
            images, names = stored["images"], stored["class_names"].tolist()
            rows, firsts = np.unique(stored["source"], return_index=True)
            before = stored.get("originals")
            fits = all(stored[name].shape == images.shape[:1] for name in CASE_COLUMNS)
            fits &= before is None or before.shape == (len(rows), *images.shape[1:])
            if not fits or not np.isin(stored["label"], range(len(names))).all():
                raise ValueError(f"{path} is damaged: its images, cases and class names do not match.")
            cases = pd.DataFrame({name: stored[name] for name in CASE_COLUMNS})
            if "files" in stored:
                cases["file"] = stored["files"]
            originals = None if before is None else Split(before, stored["label"][firsts], rows)
            further = json.loads(str(stored["preprocess"])) if stored["format_version"] > 1 else {}
            preprocess = replace(Preprocess(**further), scale=float(stored["input_scale"]))
            return cls(images, cases, names, preprocess, str(stored.get("identity", "")), originals)

    def __len__(self) -> int:
        return len(self.cases)

    def _only(self, rows: np.ndarray) -> "Suite":
        cases = self.cases.iloc[rows].reset_index(drop=True)
        originals = self.originals[np.isin(self.originals.rows, cases.source)] if self.originals else None
        images = Rows(self.images, rows) if isinstance(self.images, Rows) else self.images[rows]
        return replace(self, images=images, cases=cases, originals=originals)

    def _logits(self, net: Traceable, images: Array) -> np.ndarray:
        parts = [np.empty((0, len(self.class_names)))]
        for part in batches(images.shape):
            parts.append(net.trace(images[part]).logits)
            if parts[-1].shape[1] != len(self.class_names):
                found = f"{parts[-1].shape[1]} outputs, but the suite has {len(self.class_names)} classes"
                raise ValueError(f"The model has {found}. Replay it on a model for the same task.")
        return np.concatenate(parts)

    def _summary(self) -> dict[str, str]:
        counts = {"cases": len(self), **self.cases.family.value_counts(sort=False)}
        return {str(name): f"{count:,}" for name, count in counts.items()}


def failure_rates(outcome: pd.DataFrame, class_names: list[str]) -> str:
    """Tables by family and by class, and the overall rate. `outcome` comes from `Suite.replay`."""
    if outcome.empty:
        return "The suite has no cases."
    names = [printable(name) for name in class_names]
    named = outcome.sort_values("label", kind="stable")
    groupings = {
        "family": outcome.groupby(outcome.family.map(printable), sort=False),
        "class": named.groupby(named.label.map(lambda k: f"{k} {names[k]}"), sort=False),
    }
    blocks = []
    for title, groups in groupings.items():
        rates = groups.failed.agg(cases="size", failed="sum", rate="mean")
        rates = rates.rename_axis(index=None, columns=title)
        blocks.append(rates.to_string(formatters={"rate": "{:.1%}".format}))
    total = f"{outcome.failed.sum():,} of {len(outcome):,} cases fail ({outcome.failed.mean():.1%})."
    return "\n\n".join([*blocks, total])


def on_originals(right: np.ndarray) -> str:
    """A sentence on the flags of `Suite.originals_right`. It warns if too few are set."""
    if (~right).mean() > _TOLERATED_LOSS:
        seen = f"Accuracy on the unchanged images has dropped to {right.mean():.1%}, so fewer failing cases"
        advice = "Compare the two with neuroprofile audit --against."
        warnings.warn(f"{seen} do not show a better model. {advice}", stacklevel=2)
    images = f"{len(right):,} unchanged source images"
    return f"Accuracy on the {images}: {right.mean():.1%}, where the suite's model had 100%."


def junit_cases(outcome: pd.DataFrame, class_names: list[str]) -> list[Case]:
    """One for each image, grouped by family."""
    cases = []
    for row in outcome.itertuples():
        change, label = Change.of(row), class_names[row.label]
        how = str(change) if change != Change() else f"strength {row.strength:.3g}"
        file = getattr(row, "file", "")
        name = f"image {row.source}{f' ({file})' * bool(file)}: {how}"
        failure = f"expected {label}, got {class_names[row.replayed]}" if row.failed else None
        cases.append(Case(row.family, f"{row.family}.{label}", name, failure))
    return cases
