"""A user's own families in an audit: opening them, and making each changed image the same whenever it is read."""

import hashlib
import inspect
import re
import tempfile
import uuid
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroprofile.changes.families import Batch, Family, Perturbation, StrengthFamily
from neuroprofile.data.dataset import Dataset
from neuroprofile.images.catalogue import DEFAULT_FAMILIES
from neuroprofile.models.opening import from_file

_STRENGTHS = (0.2, 0.4, 0.6, 0.8, 1)  # for a bare function
# The audit's own steps and columns have these names.
_TAKEN = "(?i)(un)?changed|training|unfamiliar|risks|failures|n|class|taken_for|error_model|accuracy.*"
_TAKEN += "|monitor_tuning|.*_search|.*_in_views"


def named_families(changes: Any, trust: bool) -> dict[str, Family | None]:
    """From a mapping, or from names and file.py:function. One of ours is None, since it follows the settings."""
    found: list[tuple[Any, Any]] = [*changes.items()] if isinstance(changes, Mapping) else []
    for name in () if found else changes:
        family = None if name in DEFAULT_FAMILIES else from_file(name, _family, trust=trust)
        found.append((name.rpartition(":")[2], family))
    for name, family in found:
        if not isinstance(family, Family) and not (family is None and name in DEFAULT_FAMILIES):
            raise ValueError(f"The change {name!r} must be a family, such as a Perturbation, not {family!r}.")
        if not re.fullmatch(r"[^\W_][\w -]*", str(name)) or re.fullmatch(_TAKEN, name.replace(" ", "_")):
            raise ValueError(f"A change cannot be called {name!r}. Rename it, in letters, digits, - and _.")
    if not 0 < len({name.lower().replace(" ", "_") for name, _ in found}) == len(found):
        raise ValueError("changes must name one or more families, each with a name of its own.")
    return dict(found)


def _family(found: Any) -> Any:
    """A family, a function that returns one, or a function of images and a strength."""
    if not callable(found):
        return found
    return Perturbation(found, _STRENGTHS) if inspect.signature(found).parameters else found()


class Remembered(StrengthFamily):
    """A Perturbation whose results go to a temporary file, since a random one would not give them again.

    `effect` has projections of how it moves some fixed images, and is empty if that varies from call to call.
    """

    def __init__(self, family: Perturbation, images: np.ndarray, dataset: Dataset) -> None:
        super().__init__(self._recalled, family.strengths, family.unit)
        self._family, self._places = family, dict[bytes, int]()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        probes = np.random.default_rng(0).uniform(*dataset.values[:2], (2, *dataset.shape)).astype(np.float32)
        both = np.concatenate([probes.round() if dataset.values.whole else probes, images])
        total, self.effect, is_random = hashlib.sha256(), list[float](), False
        directions = np.random.default_rng(1).standard_normal((3, probes.size))
        for strength in self.strengths:
            changed = family.transformed(both, strength)
            is_random |= not np.allclose(changed, family.transformed(both[::-1], strength)[::-1], atol=1e-4)
            total.update(changed.tobytes())
            moved = (changed[:2] - both[:2]).ravel() / dataset.values.span
            self.effect += (directions @ moved / moved.size**0.5).tolist()
        self.effect, self._key = ([], uuid.uuid4().hex) if is_random else (self.effect, total.hexdigest())

    def __repr__(self) -> str:
        return f"Remembered({self.strengths}, {self._key})"

    def _recalled(self, batch: Batch, strength: float) -> np.ndarray:
        images = batch.images.astype(np.float32)
        keys = [hashlib.sha256(image.tobytes() + f"{strength:g}".encode()).digest() for image in images]
        if new := [k for k, key in enumerate(keys) if key not in self._places]:
            for k, image in zip(new, self._family.transformed(images[new], strength), strict=True):
                self._places[keys[k]] = self._file.seek(0, 2)
                self._file.write(image.tobytes())
        for image, key in zip(images, keys, strict=True):
            self._file.seek(self._places[key])
            image[:] = np.frombuffer(self._file.read(image.nbytes), np.float32).reshape(image.shape)
        return images
