"""A user's own transformations: opening them by name, and making a random one repeatable."""

import inspect
import pickle
import re
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from neuroprofile.arrays import Array, content_hash, working_dtype
from neuroprofile.changes.families import Batch, Family, Perturbation, StrengthFamily
from neuroprofile.data.dataset import Dataset
from neuroprofile.models.opening import from_file
from neuroprofile.models.own import PROBE_TEXTS

DEFAULT_STRENGTHS = (0.2, 0.4, 0.6, 0.8, 1)  # for a bare function of inputs and a strength
N_TRIAL_INPUTS = 6  # of the user's own, on which a function is tried before any long work
N_PROBES = 2  # fixed random inputs, on which two audits compare their functions


def named_families(
    changes: Iterable[str] | Mapping[str, Family | None],
    built_in: Collection[str] = (),
    *,
    reserved: str = "",
    trust: bool,
) -> dict[str, Family | None]:
    """The families that a user asks for, by name. A built-in one is None, since the settings decide its bounds.

    Args:
        changes: families by name, or a list of built-in names and of "file.py:function".
        built_in: the names of the built-in families.
        reserved: a regular expression for the names that the caller uses otherwise.
        trust: allow the code of a file to run.
    """
    if isinstance(changes, Mapping):
        pairs = list(changes.items())
    else:
        pairs = [
            (name.rpartition(":")[2], None if name in built_in else from_file(name, _as_family, trust=trust))
            for name in changes
        ]
    for name, family in pairs:
        is_built_in = family is None and name in built_in
        if not is_built_in and not isinstance(family, Family):
            raise ValueError(
                f"The transformation {name!r} must be an object such as Rotation() or a "
                f"Perturbation, not {family!r}."
            )
        if not re.fullmatch(r"[^\W_][\w -]*", str(name)) or re.fullmatch(reserved, _as_file_name(name)):
            raise ValueError(
                f"A transformation cannot be called {name!r}. Choose a name that is not reserved, and has "
                "only letters, digits, - and _."
            )
    if len({_as_file_name(name) for name, _ in pairs}) < len(pairs):
        raise ValueError("Each transformation in changes needs a name of its own.")
    return dict(pairs)


def _as_file_name(name: str) -> str:
    """Names that differ only in case or in a space would share a file."""
    return name.lower().replace(" ", "_")


def _as_family(found: Any) -> Any:
    """From a family, from a function that returns one, or from a function of inputs and a strength."""
    if not callable(found):
        return found
    return Perturbation(found, DEFAULT_STRENGTHS) if inspect.signature(found).parameters else found()


class RecordedPerturbation(StrengthFamily):
    """A `Perturbation` that gives the same result whenever it meets the same input at the same strength.

    Transformed copies are computed again whenever they are read, and a random function would then give other ones. So
    each result is kept in a temporary file. The `repr` identifies the function by its results, for use in a cache key.

    Args:
        perturbation: the user's.
        inputs: the user's inputs, of which the first few serve to try the function.
        dataset: their shape and range of values.

    Attributes:
        effect: a few random projections of how the function moves some fixed inputs, by which two audits tell that
            they used the same function. Empty if the function is random.
    """

    def __init__(self, perturbation: Perturbation, inputs: Array, dataset: Dataset) -> None:
        super().__init__(self._recorded, perturbation.strengths, perturbation.unit)
        self._perturbation = perturbation
        self._offsets: dict[tuple[str, float], int] = {}  # where each result lies in the file
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

        probes = _probes(dataset)
        trial = np.concatenate([probes, inputs[:N_TRIAL_INPUTS]])
        results = []
        effect = []
        is_random = False
        for strength in self.strengths:
            transformed = perturbation.transformed(trial, strength)
            # In reverse order, which also shows a function that seeds itself on every call.
            again = perturbation.transformed(trial[::-1], strength)[::-1]
            is_random |= not _are_alike(transformed, again)
            results.append(transformed)
            effect += _effect(probes, transformed[: len(probes)], dataset)
        self.effect = [] if is_random else effect
        self._key = uuid.uuid4().hex if is_random else content_hash(np.concatenate(results))

    def __repr__(self) -> str:
        return f"RecordedPerturbation({self.strengths}, {self._key})"

    def _recorded(self, batch: Batch, strength: float) -> np.ndarray:
        """Transform and record the inputs that are new, and read all results back."""
        inputs = batch.images.astype(working_dtype(batch.images))
        keys = [(content_hash(inputs[row : row + 1]), strength) for row in range(len(inputs))]
        if new_rows := [row for row, key in enumerate(keys) if key not in self._offsets]:
            for row, result in zip(
                new_rows, self._perturbation.transformed(inputs[new_rows], strength), strict=True
            ):
                self._offsets[keys[row]] = self._file.seek(0, 2)
                pickle.dump(result, self._file)
        results = np.empty_like(inputs)
        for row, key in enumerate(keys):
            self._file.seek(self._offsets[key])
            results[row] = pickle.load(
                self._file
            )  # the file has no name, so only this process has written to it
        return results


def _probes(dataset: Dataset) -> np.ndarray:
    """Fixed inputs of the data set's kind. Stored audits hold the effect on these, so they must not change."""
    if not dataset.shape:
        return np.array(PROBE_TEXTS, object)
    values = dataset.values
    probes = np.random.default_rng(0).uniform(values.low, values.high, (N_PROBES, *dataset.shape))
    probes = probes.astype(np.float32)
    return probes.round() if values.whole else probes


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second) if first.dtype == object else np.allclose(first, second, atol=1e-4)


def _effect(probes: np.ndarray, transformed: np.ndarray, dataset: Dataset) -> list[float]:
    """A few numbers that sum up what a function did to the probes: checksums of texts, or random projections."""
    if probes.dtype == object:
        return [zlib.crc32(ascii(text).encode()) / 2**32 for text in transformed]
    directions = np.random.default_rng(1).standard_normal((3, probes.size))
    movement = (transformed - probes).ravel() / dataset.values.span
    return (directions @ movement / movement.size**0.5).tolist()
