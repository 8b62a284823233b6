"""Rows of numbers as a kind of input: the implementation of `changes.kinds.InputKind`, which documents each method.

No transformation keeps the label of every table's rows, so this kind has no built-in ones.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, ValueRange, as_many_as_fit, evenly, in_memory, require_finite
from neuroprofile.changes.families import Fill
from neuroprofile.changes.kinds import InputKind
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.data.duplicates import Duplicates
from neuroprofile.data.input_set import GivenLabels, InputSet
from neuroprofile.models.classifier import Classifier
from neuroprofile.rows.duplicates import find_duplicates
from neuroprofile.rows.preprocess import as_rows
from neuroprofile.rows.reading import flat_sample, labels_of, read_rows
from neuroprofile.trace import Traceable

SAMPLE_SIZE = 2000  # rows, which is plenty for each feature's mean and deviation
# Synthetic OOD rows are Gaussian noise of so many times each feature's deviation. With five features, 97% of them
# then lie further from the mean than 99% of Gaussian data.
OOD_DEVIATIONS = 4
MAX_NAMED_FEATURES = (
    200  # with more, a row is a signal or an embedding, whose single values tell a reader nothing
)
MAX_SHOWN_FEATURES = 8  # of one row on a page


@dataclass
class NumberRows(InputKind):
    """What the rows of one table look like, or the arrays of one data set.

    Attributes:
        shape: (features,), or any other.
        mean, deviation: of each value, in that shape.
        feature_names: the table's headings, if it has any. Only an audit knows them.
    """

    shape: tuple[int, ...]
    mean: np.ndarray
    deviation: np.ndarray
    feature_names: list[str] | None = None
    fill: Fill = 0.0

    name = "rows"
    noun = "row"

    @classmethod
    def recognises(cls, source: Any, net: Classifier, settings: Any) -> bool:
        return flat_sample(source) is not None

    @classmethod
    def load(cls, given: Any, net: Traceable) -> Array:
        return as_rows(given)

    @classmethod
    def read_set(
        cls,
        source: Any,
        shape: Sequence[int | None] | None,
        preprocess: Any,
        settings: Mapping[str, Any],
        *,
        class_names: list[str] | None = None,
        label_column: str | None = "",
    ) -> InputSet:
        # New rows may still have the test set's column of labels, even where no labels are wanted.
        other_columns = [*(settings.get("by") or ()), settings.get("group"), settings.get("label_column")]
        data, headings = read_rows(
            source,
            feature_columns=settings.get("feature_columns"),
            other_columns=list(filter(None, other_columns)),
            n_features=shape[0] if shape and len(shape) == 1 else None,
            label_column=label_column,
            class_names=class_names,
        )
        return replace(data, feature_names=headings)

    @classmethod
    def read_new(
        cls,
        given: Any,
        dataset: Dataset,
        preprocess: Any,
        settings: Mapping[str, Any],
        *,
        scale_of: str | None,
    ) -> InputSet:
        """A table's features are taken by the headings that the test set had. One row may come without its axis."""
        if isinstance(given, Mapping | pd.Series):
            given = pd.DataFrame([given])
        if isinstance(given, np.ndarray | list | tuple):
            rows = np.asarray(given)
            data = InputSet(as_rows(rows[None] if rows.shape == dataset.shape else rows))
        else:
            data = cls.read_set(given, dataset.shape, preprocess, settings)
        if data.images.shape[1:] != dataset.shape:
            raise ValueError(
                f"These rows have the shape {data.images.shape[1:]}, but the model was tested on {dataset.shape}."
            )
        return data

    @classmethod
    def labels_in(
        cls,
        path: Path,
        files: list[str],
        dataset: Dataset,
        label_column: str | None,
        settings: Mapping[str, Any],
    ) -> GivenLabels | None:
        return labels_of(
            path,
            label_column,
            class_names=dataset.class_names,
            feature_columns=settings.get("feature_columns"),
            n_features=dataset.shape[0],
        )

    @classmethod
    def duplicates(cls, test: Split, train: Split | None) -> Duplicates:
        return find_duplicates(test, train)

    @classmethod
    def describing(cls, inputs: Array, *, fill: Fill | None = None) -> Self:
        shape = inputs.shape[1:]
        sample = inputs[np.array(evenly(range(len(inputs)), as_many_as_fit(shape, SAMPLE_SIZE)))]
        require_finite(sample, f"Some of the {cls.noun}s")
        return cls(
            shape=shape, mean=sample.mean(axis=0, dtype=float), deviation=sample.std(axis=0, dtype=float)
        )

    @classmethod
    def for_audit(cls, inputs: Array, settings: Any) -> tuple[Self, ValueRange]:
        kind = replace(cls.describing(inputs), feature_names=settings.feature_columns)
        if not kind.deviation.any():
            raise ValueError(f"All the test {cls.noun}s are the same: there is nothing to audit.")
        return kind, ValueRange.of(inputs)

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], *, fill: Fill) -> Self:
        return cls(shape=stored["mean"].shape, mean=stored["mean"], deviation=stored["deviation"])

    def arrays(self) -> dict[str, Any]:
        return {"mean": self.mean, "deviation": self.deviation}

    def ood_inputs(self, most: int, seed: int) -> np.ndarray:
        noise = np.random.default_rng(seed).standard_normal((as_many_as_fit(self.shape, most), *self.shape))
        return (self.mean + OOD_DEVIATIONS * self.deviation * noise).astype(np.float32)

    @classmethod
    def tuning_ood(cls, held_out: Array, seed: int) -> dict[str, np.ndarray]:
        return {"noise": cls.describing(held_out).ood_inputs(len(held_out), seed)}

    def traits(self, split: Split, original_sizes: np.ndarray | None) -> pd.DataFrame:
        """The features themselves."""
        if not self._named_features:
            return super().traits(split, original_sizes)
        return pd.DataFrame(in_memory(split.images), columns=self._named_features)

    def preview(self, item: np.ndarray) -> np.ndarray:
        """Each feature with its value, as text."""
        values = item.ravel().tolist()
        return np.array(
            [f"{name} = {value:.4g}" for name, value in zip(self._named_features, values, strict=False)], str
        )

    @classmethod
    def shown(
        cls, before: np.ndarray | None, after: np.ndarray, shape: tuple[int, ...]
    ) -> list[tuple[str, str]]:
        """The first few features. Those that a transformation has changed come before the others."""
        before = after if before is None else before
        pieces: list[tuple[str, str]] = []
        for feature in np.argsort(before == after, kind="stable")[:MAX_SHOWN_FEATURES]:
            name, _, old = str(before[feature]).rpartition(" = ")
            new = str(after[feature]).rpartition(" = ")[2]
            pieces.append(("same", f"{', ' if pieces else ''}{name} = "))
            pieces += [("same", old)] if old == new else [("removed", old), ("added", new)]
        if len(after) > MAX_SHOWN_FEATURES:
            pieces.append(("same", ", …"))
        return pieces

    @property
    def _named_features(self) -> list[str]:
        """What to call each feature, or none if a reader could make nothing of them."""
        if len(self.shape) > 1 or math.prod(self.shape) > MAX_NAMED_FEATURES:
            return []
        return self.feature_names or [f"feature {number}" for number in range(self.shape[0])]
