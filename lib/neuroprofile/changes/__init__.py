"""Families of changes, the search for failures among them, and suites of what it finds."""

from neuroprofile.changes.changed import Changed
from neuroprofile.changes.failures import search, search_past
from neuroprofile.changes.noise import NOISE_KINDS, Noise
from neuroprofile.changes.sampling import (
    UNCHANGED,
    across_range,
    at_random,
    drawn_from,
    randomly_changed,
    side_by_side,
    survivors,
)
from neuroprofile.changes.suite import Suite
from neuroprofile.changes.table import ATTACKS, CONTROL, GEOMETRIC, NATURAL, combination

__all__ = [
    "ATTACKS",
    "CONTROL",
    "GEOMETRIC",
    "NATURAL",
    "NOISE_KINDS",
    "UNCHANGED",
    "Changed",
    "Noise",
    "Suite",
    "across_range",
    "at_random",
    "combination",
    "drawn_from",
    "randomly_changed",
    "search",
    "search_past",
    "side_by_side",
    "survivors",
]
