"""Texts on their way to a model. The library holds them in an array (texts,) of Python strings, of dtype object."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows, ValueRange
from neuroprofile.models.base import Backend
from neuroprofile.models.probe import Shape

# The length of a long novel. Transforming a longer text many times would take minutes.
MAX_CHARACTERS = 1_000_000
# Half of a character, which broken JSON can hold and no tokenizer takes.
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class TextPreprocess:
    """The `Preprocessor` for text. Tokenizing is left to the model.

    Attributes:
        max_characters: the model reads no more than this, from the start or from the end of a text. The middle
            of a text of over twice that length is dropped. None if the model may read all of a text.
        scale: must be 1.
    """

    max_characters: int | None = None
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.scale != 1:
            raise ValueError("Texts cannot be scaled. Leave out input_scale.")

    def load(self, given: Any, backend: Backend, runs_on: Callable[[Shape], bool]) -> Array:
        return self.texts(given)

    def texts(self, given: Any) -> Array:
        """A list, an array or a Series of strings as the library holds texts. A missing value is an empty text."""
        if isinstance(given, Rows) and given.dtype == object:
            return given
        is_one_thing = isinstance(given, str | bytes | os.PathLike | Mapping | pd.DataFrame)
        if is_one_thing or not isinstance(given, Iterable):
            raise ValueError(
                f"This model takes a list of texts, not a {type(given).__name__}. For one text, pass [text]."
            )
        return np.array([self._checked(text, row) for row, text in enumerate(given)], object)

    def _checked(self, text: object, row: int) -> str:
        if not isinstance(text, str):
            if pd.isna(text) is True:  # for a list, `isna` gives an array
                return ""
            raise ValueError(f"This model takes texts, but row {row} is of the type {type(text).__name__}.")
        if self.max_characters and len(text) > 2 * self.max_characters:
            text = text[: self.max_characters] + text[-self.max_characters :]
        elif not self.max_characters and len(text) > MAX_CHARACTERS:
            raise ValueError(
                f"The text in row {row} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it."
            )
        return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", str(text))

    def for_further_inputs(self, values: ValueRange) -> Self:
        return self

    def normalised(self, batch: np.ndarray) -> np.ndarray:
        return batch

    def departures(self) -> dict[str, Any]:
        return {"max_characters": self.max_characters} if self.max_characters else {}

    def probe_shapes(self) -> list[Shape]:
        return [()]
