"""Checks of arguments that several packages share, and the errors behind the command line's exit statuses."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike


class BadInput(ValueError):
    """The user's files or settings are at fault, and not our code. A command exits with status 2."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of the traceback, whose frames would only bury the message."""
        return [str(self)]


class StageFailed(RuntimeError):
    """One of the study's notebooks did not reach its end. A command exits with status 3."""


def require_number(name: str, value: object, *, above: float = -math.inf, at_most: float = math.inf) -> None:
    """Refuse the argument `name` unless it is a finite number with above < value <= at_most."""
    if isinstance(value, Real) and math.isfinite(value) and above < float(value) <= at_most:
        return
    bounds = []
    if above > -math.inf:
        bounds.append(f" above {above:g}")
    if at_most < math.inf:
        bounds.append(f" at most {at_most:g}")
    raise ValueError(f"{name} must be a finite number{' and'.join(bounds)}, not {value!r}.")


def numbers_of(name: str, given: ArrayLike | None, *, above: float) -> tuple[float, ...] | None:
    """The argument `name`, which is one number or several, as a tuple. Each must be finite and over `above`."""
    if given is None:
        return None
    values = np.ravel(given).tolist()
    for value in values or [given]:  # an empty list is refused as not a number
        require_number(f"Each value of {name}", value, above=above)
    return tuple(map(float, values))


def require_count(name: str, value: object, *, at_least: int = 1) -> None:
    """Refuse the argument `name` unless it is an integer of at least `at_least`."""
    if not isinstance(value, Integral) or int(value) < at_least:
        raise ValueError(f"{name} must be a whole number of at least {at_least}, not {value!r}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse the argument `name` unless it is one of the strings `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def one_label_per_row(labels: ArrayLike, n_rows: int) -> np.ndarray:
    """`labels`, which may be flat or one column, as an array (n_rows,)."""
    array = np.asarray(labels)
    if array.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"Expected one label for each of {n_rows} rows, not labels of shape {array.shape}.")
    return array.reshape(n_rows)


def output_indices(labels: ArrayLike, n_rows: int, n_classes: int) -> np.ndarray:
    """`labels` as int64 (n_rows,), if each is the index of one of a network's `n_classes` outputs."""
    array = one_label_per_row(labels, n_rows)
    is_numeric = array.dtype.kind in "biuf"
    valid = np.isin(array, np.arange(n_classes)) if is_numeric else np.zeros(n_rows, bool)
    if not valid.all():
        row = int(valid.argmin())
        raise ValueError(
            f"Labels must be the network's output indices, 0 to {n_classes - 1}, "
            f"but row {row} has {array.item(row)!r}. Renumber them."
        )
    return array.astype(np.int64)


def missed_limits(max_missed: object, class_names: Sequence[str]) -> dict[int, float]:
    """The argument `max_missed`, whose keys are class names or output indices, with output indices as its keys."""
    if max_missed is None:
        return {}
    if not isinstance(max_missed, Mapping):
        raise ValueError(
            f'max_missed must map classes to shares, as in {{"defect": 0.1}}, not {max_missed!r}.'
        )
    names = list(class_names)
    limits = {}
    for key, limit in max_missed.items():
        require_number(f"max_missed for {key!r}", limit, above=0, at_most=1)
        if isinstance(key, str) and key in names:
            limits[names.index(key)] = float(limit)
        elif isinstance(key, Integral) and 0 <= int(key) < len(names):
            limits[int(key)] = float(limit)
        else:
            raise ValueError(
                f"max_missed names {key!r}, which is no class of this model. "
                f"Give a class name, such as {names[-1]!r}, or an index from 0 to {len(names) - 1}."
            )
    return limits


@contextmanager
def blaming_input() -> Iterator[None]:
    """Wraps code that reads what the user supplied, and turns its ValueError or OSError into `BadInput`."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise BadInput(str(error)) from error


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Wraps the import of an optional dependency. If that is missing, the error names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(
            f'This needs {error.name}, which is not installed. Run: pip install "neuroprofile[{extra}]"'
        ) from error
