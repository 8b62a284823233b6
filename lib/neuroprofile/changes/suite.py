"""A regression suite: failing inputs, with all that is needed to try them on another model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows, as_many_as_fit, batches, end_to_end, evenly, in_memory
from neuroprofile.changes.families import PARAMETERS
from neuroprofile.changes.search import Failures
from neuroprofile.data.dataset import IMAGES, Dataset, Split, file_names
from neuroprofile.display import Summarised
from neuroprofile.storage.archives import opened_archive, save_archive
from neuroprofile.storage.files import PathLike
from neuroprofile.storage.migrations.suite import to_current
from neuroprofile.trace import Traceable, label_margin

FORMAT = "neuroprofile suite"
FORMAT_VERSION = 4
# The columns that describe a case, each with its stored type.
CASE_COLUMNS = {
    "source": np.int64,
    "family": str,
    "label": np.int64,
    "prediction": np.int64,
    **dict.fromkeys([*PARAMETERS, "strength", "distance"], np.float64),
}
# In logits. Their last digits vary with the batch, so a failure by less than this might not fail again.
MIN_FAILURE_MARGIN = 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Suite(Summarised):
    """Transformed inputs that a model got wrong, although it got their originals right. Each is a *case*.

    Attributes:
        images: (cases, ...), resized and cropped for the model, but not yet scaled or normalised.
        cases: a row for each, with `CASE_COLUMNS` and the original's file.
        class_names: in the order of the model's outputs.
        preprocess: the arguments of the `Preprocess` that the model had.
        identity: the model's, where it is known.
        originals: each original once, in the order of their sources. Old suites have none.
        kind: of the inputs, as in `kinds.KINDS`.
    """

    images: Array
    cases: pd.DataFrame
    class_names: list[str]
    preprocess: dict[str, Any]
    identity: str = ""
    originals: Split | None = None
    kind: str = IMAGES

    @classmethod
    def collect(
        cls,
        found: Mapping[str, Failures],
        distances: Mapping[str, np.ndarray],
        dataset: Dataset,
        files: Sequence[str] | None = None,
    ) -> Self:
        """From the failures of each named family, and the paper's distance of each. `files` is indexed by source."""
        tables = [
            failures.table.assign(family=name, distance=distances[name]) for name, failures in found.items()
        ]
        cases = pd.concat(tables, ignore_index=True)
        cases["file"] = file_names(files, cases.source)
        sources, first_cases = np.unique(cases.source, return_index=True)
        before = end_to_end([failures.origin.images for failures in found.values()])
        labels = cases.label.to_numpy(np.int64)
        return cls(
            images=end_to_end([failures.images for failures in found.values()]),
            cases=cases,
            class_names=dataset.class_names,
            preprocess=dataset.preprocess | {"scale": dataset.input_scale},
            identity=dataset.weights,
            kind=dataset.kind,
            originals=Split(images=Rows(before, first_cases), labels=labels[first_cases], rows=sources),
        )

    def confirmed(self, net: Traceable | np.ndarray) -> "Suite":
        """The cases that a network gets clearly wrong. Its logits, (cases, classes), may stand in for it."""
        logits = net if isinstance(net, np.ndarray) else self._logits(net, self.images)
        margins = label_margin(logits, self.cases.label.to_numpy(np.int64))
        return self._only(np.flatnonzero(margins < -MIN_FAILURE_MARGIN))

    def held(self) -> "Suite":
        """With its inputs in memory. Of a family with too many for that, evenly spaced cases remain."""
        most = as_many_as_fit(self.images.shape[1:], len(self))
        kept = []
        for rows in self.cases.groupby("family").indices.values():
            kept += evenly(rows, most)
        fewer = self._only(np.array(sorted(kept), np.int64))
        return replace(fewer, images=in_memory(fewer.images))

    def replay(self, net: Traceable) -> pd.DataFrame:
        """The cases, with the columns replayed (the prediction of `net`) and failed (whether that is wrong)."""
        replayed = self._logits(net, self.images).argmax(axis=1)
        return self.cases.assign(replayed=replayed, failed=replayed != self.cases.label)

    def originals_right(self, net: Traceable) -> np.ndarray | None:
        """Whether `net` gets each original right, as the suite's own model did. None if the suite has no originals."""
        if not self.originals:
            return None
        return self._logits(net, self.originals.images).argmax(axis=1) == self.originals.labels

    def save(self, path: PathLike) -> None:
        """Write an .npz file, which holds no pickle."""
        arrays: dict[str, Any] = {
            name: np.array(self.cases[name].tolist(), dtype) for name, dtype in CASE_COLUMNS.items()
        }
        arrays["images"] = _storable(self.images)
        arrays["kind"] = self.kind
        arrays["class_names"] = self.class_names
        arrays["preprocess"] = json.dumps(self.preprocess)
        arrays["input_scale"] = float(self.preprocess.get("scale", 1))
        arrays["identity"] = str(self.identity)
        arrays["files"] = np.array(list(self.cases.get("file", [""] * len(self))), str)
        if self.originals:
            arrays["originals"] = _storable(self.originals.images)
        save_archive(path, FORMAT, FORMAT_VERSION, arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file of `save`, from any release."""
        with opened_archive(path, FORMAT, FORMAT_VERSION) as archive:
            stored = to_current(archive)
            images = _restored(stored["images"])
            class_names = stored["class_names"].tolist()
            sources, first_cases = np.unique(stored["source"], return_index=True)
            before = _restored(stored["originals"]) if "originals" in stored else None
            has_all_columns = all(stored[name].shape == images.shape[:1] for name in (*CASE_COLUMNS, "files"))
            has_all_originals = before is None or before.shape == (len(sources), *images.shape[1:])
            has_known_labels = np.isin(stored["label"], range(len(class_names))).all()
            if not (has_all_columns and has_all_originals and has_known_labels):
                raise ValueError(f"{path} is damaged: its inputs, cases and class names do not match.")
            labels = stored["label"][first_cases]
            return cls(
                images=images,
                cases=pd.DataFrame({name: stored[name] for name in CASE_COLUMNS}).assign(
                    file=stored["files"]
                ),
                class_names=class_names,
                preprocess=json.loads(str(stored["preprocess"])) | {"scale": float(stored["input_scale"])},
                identity=str(stored["identity"]),
                kind=str(stored["kind"]),
                originals=None if before is None else Split(images=before, labels=labels, rows=sources),
            )

    def __len__(self) -> int:
        return len(self.cases)

    def _only(self, rows: np.ndarray) -> "Suite":
        cases = self.cases.iloc[rows].reset_index(drop=True)
        originals = self.originals[np.isin(self.originals.rows, cases.source)] if self.originals else None
        images = Rows(self.images, rows) if isinstance(self.images, Rows) else self.images[rows]
        return replace(self, images=images, cases=cases, originals=originals)

    def _logits(self, net: Traceable, inputs: Array) -> np.ndarray:
        """(inputs, classes). A model with another number of classes is refused."""
        logits = np.empty((len(inputs), len(self.class_names)))
        for part in batches(inputs.shape):
            traced = net.trace(inputs[part]).logits
            if traced.shape[1] != len(self.class_names):
                raise ValueError(
                    f"The model has {traced.shape[1]} outputs, but the suite has {len(self.class_names)} classes. "
                    "Replay it on a model for the same task."
                )
            logits[part] = traced
        return logits

    def _summary(self) -> dict[str, str]:
        counts = {"cases": len(self), **self.cases.family.value_counts(sort=False)}
        return {str(name): f"{count:,}" for name, count in counts.items()}


def _storable(inputs: Array) -> np.ndarray:
    """Texts become one JSON string, since NumPy would pickle them or pad each to the longest."""
    held = in_memory(inputs)
    return np.array(json.dumps(held.tolist())) if held.dtype == object else held


def _restored(stored: np.ndarray) -> np.ndarray:
    return np.array(json.loads(str(stored)), object) if stored.dtype.kind == "U" else stored
