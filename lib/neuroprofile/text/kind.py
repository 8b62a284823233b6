"""Text as a kind of input: the implementation of `changes.kinds.InputKind`, which documents each method."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, ValueRange
from neuroprofile.changes.families import Fill
from neuroprofile.changes.kinds import InputKind
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.data.duplicates import Duplicates
from neuroprofile.data.input_set import GivenLabels, InputSet
from neuroprofile.models.classifier import Classifier, as_inputs
from neuroprofile.text import appearance, synthetic
from neuroprofile.text.duplicates import find_duplicates
from neuroprofile.text.preprocess import TextPreprocess
from neuroprofile.text.reading import holds_texts, labels_of, read_texts
from neuroprofile.text.synthetic import TextStatistics
from neuroprofile.text.transformations import DEFAULT_FAMILIES
from neuroprofile.trace import Traceable

MAX_EXCERPT = 2000  # characters of a text in a table, which is a page of prose
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".gz")
_INVISIBLE = ("Zs", "Zl", "Zp", "Cc", "Cf")  # Unicode's categories of spaces, controls and format characters


@dataclass
class Texts(InputKind):
    """What the texts of one data set look like. A text has no axes, so its shape is empty."""

    statistics: TextStatistics
    shape: tuple[int, ...] = ()
    fill: Fill = 0.0

    name = "text"
    noun = "text"
    column_names: ClassVar[Mapping[str, str]] = {
        "images": "inputs",
        "file": "text",
        "match_file": "match_text",
        "changed_file": "changed_text",
    }
    # With these, an audit of 2,000 sentences costs under ten passes over them.
    max_sizes: ClassVar[Mapping[str, int]] = {"copies": 800, "search_size": 100, "train_size": 5000}
    families = DEFAULT_FAMILIES
    tuning_families = ("typos",)

    @classmethod
    def recognises(cls, source: Any, net: Classifier, settings: Any) -> bool:
        return bool(settings.text_column) or holds_texts(source)

    @classmethod
    def load(cls, given: Any, net: Traceable) -> Array:
        return as_inputs(net, given) if isinstance(net, Classifier) else TextPreprocess().texts(given)

    @classmethod
    def read_set(
        cls,
        source: Any,
        shape: Sequence[int | None] | None,
        preprocess: TextPreprocess,
        settings: Mapping[str, Any],
        *,
        class_names: list[str] | None = None,
        label_column: str | None = "",
    ) -> InputSet:
        data = read_texts(
            source,
            text_column=settings.get("text_column"),
            label_column=label_column,
            class_names=class_names,
        )
        texts = preprocess.texts(data.images)
        return replace(data, images=texts, excerpts=cls.excerpts(texts))

    @classmethod
    def read_new(
        cls,
        given: Any,
        dataset: Dataset,
        preprocess: TextPreprocess,
        settings: Mapping[str, Any],
        *,
        scale_of: str | None,
    ) -> InputSet:
        """A string is one text, and never the name of a file: a service's clients could read its files otherwise."""
        if isinstance(given, str) and given.lower().endswith(_TABLE_SUFFIXES):
            raise ValueError(
                f"{given[-80:]!r} could be a text or a file. Pass a text in a list, and a file as a pathlib.Path."
            )
        if isinstance(given, str):
            given = [given]
        if isinstance(given, list | tuple | np.ndarray):
            return InputSet(preprocess.texts(given))
        return cls.read_set(given, dataset.shape, preprocess, settings)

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
            path, label_column, class_names=dataset.class_names, text_column=settings.get("text_column")
        )

    @classmethod
    def are_empty(cls, inputs: Array) -> np.ndarray:
        return np.array(
            [all(unicodedata.category(each) in _INVISIBLE for each in text) for text in inputs[:]], bool
        )

    @classmethod
    def duplicates(cls, test: Split, train: Split | None) -> Duplicates:
        return find_duplicates(test, train)

    @classmethod
    def describing(cls, inputs: Array, *, fill: Fill | None = None) -> Self:
        return cls(statistics=TextStatistics.of(inputs[:]))

    @classmethod
    def for_audit(cls, inputs: Array, settings: Any) -> tuple[Self, ValueRange]:
        if cls.are_empty(inputs).all():
            raise ValueError("Every test text is empty. Name the column that holds them with --text-column.")
        return cls.describing(inputs), ValueRange(low=0, high=0, whole=True)

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], *, fill: Fill) -> Self:
        return cls(statistics=TextStatistics.from_arrays(stored))

    def arrays(self) -> dict[str, Any]:
        return self.statistics.arrays()

    def are_blank(self, inputs: np.ndarray) -> np.ndarray:
        return self.are_empty(inputs)

    def ood_inputs(self, most: int, seed: int) -> np.ndarray:
        return self.statistics.ood_texts(most, seed)

    @classmethod
    def tuning_ood(cls, held_out: Array, seed: int) -> dict[str, np.ndarray]:
        return synthetic.tuning_ood(held_out[:], seed)

    @classmethod
    def excerpts(cls, inputs: Array) -> list[str]:
        return [text if len(text) <= MAX_EXCERPT else f"{text[:MAX_EXCERPT]}…" for text in inputs[:]]

    def traits(self, split: Split, original_sizes: np.ndarray | None) -> pd.DataFrame:
        return appearance.traits(split.images[:])

    def preview(self, item: np.ndarray) -> np.ndarray:
        return np.array(item, str)

    @classmethod
    def shown(
        cls, before: np.ndarray | None, after: np.ndarray, shape: tuple[int, ...]
    ) -> list[tuple[str, str]]:
        return appearance.marked_edit(None if before is None else str(before), str(after))
