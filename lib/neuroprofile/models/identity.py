"""Knowing a model again. Its file will not do: saving a model twice gives different bytes."""

import dis
import hashlib
import json
import math
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from neuroprofile.data.layout import MAX_CHANNELS
from neuroprofile.models.base import Model
from neuroprofile.models.preprocess import Preprocess


class Identity(str):
    """A hash of weights, layer and preprocessing, a hyphen, and a hash of the structure.

    Programs and run folders have stored the first hash alone, so an identity also equals that. It hashes
    as the whole string, so that a key stored from now on is found again.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.partition("-")[0])

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def identity_of(model: Model, layer: str | None, preprocess: Preprocess) -> Identity:
    further = {name: value for name, value in preprocess.departures().items() if name != "scale"}
    total = hashlib.sha256(repr((layer, preprocess.scale, *sorted(further.items()))).encode())
    for _, weight in model.weights():
        values = np.ascontiguousarray(weight)
        total.update(repr(values.shape).encode() + values.tobytes())
    structure = hashlib.sha256(json.dumps(model.structure(), sort_keys=True).encode())
    return Identity(f"{total.hexdigest()}-{structure.hexdigest()[:16]}")


def numbers_of(owner: Any, method: Any) -> list[Any]:
    """For a layer of the user's own: its short lists of numbers, and those written in its code."""
    found = {}
    for name, value in vars(owner).items():
        if isinstance(value, FunctionType):
            found[name] = constants_in(value)
        elif not name.startswith("_") and (numbers := _few_floats(value)):
            found[name] = numbers
    return [found, constants_in(method)]


def constants_in(function: Any) -> list[float]:
    """The numbers written in a function. Its bytecode would change with Python's version."""
    return sorted(set(_numbers(getattr(function, "__code__", None))))


def _numbers(constant: Any) -> Iterator[float]:
    if isinstance(constant, CodeType):
        loads = (
            each for each in dis.get_instructions(constant) if each.opname.endswith(("_CONST", "_SMALL_INT"))
        )
        yield from _numbers(tuple(each.argval for each in loads))
    elif isinstance(constant, tuple):
        for part in constant:
            yield from _numbers(part)
    elif isinstance(constant, float) or (isinstance(constant, int) and abs(constant) > MAX_CHANNELS):
        yield float(constant)  # smaller whole numbers are axes and flags, some of them the compiler's


def _few_floats(value: Any) -> list[float]:
    """Such as a mean for each channel. Whole numbers may be counters, and larger arrays may be caches."""
    if hasattr(value, "tolist") and math.prod(value.shape) <= MAX_CHANNELS:
        value = value.reshape(-1).tolist()
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values if len(values) <= MAX_CHANNELS and all(isinstance(each, float) for each in values) else []
