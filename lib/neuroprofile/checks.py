"""Checks on arguments that several parts of the library share, and the errors behind our exit statuses."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np


class BadInput(ValueError):
    """The user's files or settings are at fault, not a notebook: a batch run exits with status 2."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows. Our own frames would only bury the message."""
        return [str(self)]


class StageFailed(RuntimeError):
    """A notebook did not reach its end: a batch run exits with status 3."""


def require_number(name: str, value: Any, *, above: float = -math.inf, at_most: float = math.inf) -> None:
    if isinstance(value, Real) and math.isfinite(value) and above < float(value) <= at_most:
        return
    bounds = [f" above {above:g}"] * (above > -math.inf) + [f" at most {at_most:g}"] * (at_most < math.inf)
    raise ValueError(f"{name} must be a finite number{' and'.join(bounds)}, not {value!r}.")


def require_count(name: str, value: Any, *, at_least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < at_least:
        raise ValueError(f"{name} must be a whole number of at least {at_least}, not {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def one_label_per_row(labels: Any, n_rows: int) -> np.ndarray:
    array = np.asarray(labels)
    if array.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"Expected one label for each of {n_rows} rows, not labels of shape {array.shape}.")
    return array.reshape(n_rows)


def output_indices(labels: Any, n_rows: int, n_classes: int) -> np.ndarray:
    """`labels` as int64, if each names one of a network's outputs."""
    array = one_label_per_row(labels, n_rows)
    known = np.isin(array, np.arange(n_classes)) if array.dtype.kind in "biuf" else np.zeros(n_rows, bool)
    if not known.all():
        row = int(np.argmin(known))
        found = f"0 to {n_classes - 1}, but row {row} has {array[row : row + 1].tolist()[0]!r}"
        raise ValueError(f"Labels must be the network's output indices, {found}. Renumber them.")
    return array.astype(np.int64)


@contextmanager
def blaming_input() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise BadInput(str(error)) from error


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the import of a package that only this extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'pip install "neuroprofile[{extra}]"'
        raise ValueError(f"This needs {error.name}, which is not installed. Run: {remedy}") from error
