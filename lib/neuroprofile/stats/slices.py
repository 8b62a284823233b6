"""Slices of a test set: those that a column names, and weak spots that nobody named."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy

from neuroprofile.stats.estimates import effective_size, share
from neuroprofile.stats.robustness import FEWEST_IN_A_CLASS, UNCHANGED, reweighted

MEASURES = ("accuracy", "changed_accuracy", "accepted", "wrong")
_BY_CHANCE = 0.025  # how often a set without weak slices may be said to have one
_TAILS, _CLUSTERS, _MOST_SPOTS, _FEWEST, _LEAST_GAP = (0.1, 0.25, 0.4), (3, 6, 12), 4, 10, 0.05
_CLASS_PRIOR = 20  # imaginary images of each class, as often wrong as all are


def by_slice(outcomes: pd.DataFrame, columns: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """The `MEASURES` for each value of each column, the weakest first. `columns` has a row for each source."""
    table = []
    for column in columns:
        values = outcomes.source.map(columns[column])
        for value, rows in outcomes.groupby(values):
            own, changed = rows[rows.change == UNCHANGED], rows[rows.change != UNCHANGED]
            judged, accuracy = own[~own.fitted_on & (threshold > 0)], share(own.right, own.group)
            taken = judged[judged.risk <= threshold]
            inside = (values == value)[outcomes.change == UNCHANGED].to_numpy()
            row = {"column": column, "slice": value, "n": len(own)}
            sides = [_errors(outcomes.head(len(inside))[x]) for x in (inside, ~inside) if not inside.all()]
            counts = [(k, n - k) for k, n in sides]
            row["p_value"] = scipy.stats.fisher_exact(counts, "greater")[1] if sides else 1
            accepted = share(judged.risk <= threshold, judged.group)
            figures = accuracy, reweighted(changed, accuracy.value), accepted
            for name, figure in zip(MEASURES, (*figures, share(~taken.right, taken.group)), strict=True):
                row |= figure.columns(name)
            table.append(row)
    slices = pd.DataFrame(table).sort_values("accuracy", kind="stable", ignore_index=True)
    clearly_worse = (slices.pop("p_value") <= _BY_CHANCE / len(slices)) & (slices.n >= FEWEST_IN_A_CLASS)
    return slices.assign(clearly_worse=clearly_worse)


def candidates(
    traits: pd.DataFrame, profiles: np.ndarray, finding: np.ndarray, seed: int
) -> Iterator[tuple[tuple[str, str, float], np.ndarray]]:
    """Masks of the images, each with its trait, side and limit. Only the images `finding` shape them."""
    from sklearn.cluster import KMeans  # here, since it is slow to import

    for name, values in traits.items():
        for tail in _TAILS:
            low, high = values[finding].quantile([tail, 1 - tail])
            yield (str(name), "under", low), (values < low).to_numpy()
            yield (str(name), "over", high), (values > high).to_numpy()
    known = profiles[finding]
    for k in _CLUSTERS:
        if len(np.unique(known, axis=0)) >= _FEWEST * k:
            clusters = KMeans(k, random_state=seed).fit(known).predict(profiles)
            yield from ((("profile", "cluster", np.nan), clusters == number) for number in range(k))


def weak_spots(
    rows: pd.DataFrame, masks: list[tuple[tuple[str, str, float], np.ndarray]], finding: np.ndarray
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """The masks with more errors than their classes explain, both on the rows `finding` and on the others.

    A few are chosen on the first part, each on images that no earlier one holds. The figures are of the second.
    """
    wrong, left, chosen = 1 - rows.right.astype(float), finding.copy(), list[Any]()

    def p_value(mask: np.ndarray, among: np.ndarray) -> float:
        inside, some = mask[among], wrong[among]
        if not _FEWEST <= inside.sum() <= among.sum() - _FEWEST:
            return 1.0
        if some[inside].mean() - some[~inside].mean() < _LEAST_GAP:
            return 1.0
        by_class = some.groupby(rows.label[among])
        sums, sizes = by_class.transform("sum"), by_class.transform("size")
        usual = (sums + _CLASS_PRIOR * some.mean()) / (sizes + _CLASS_PRIOR)
        errors, n = _errors(rows[among][inside])
        return float(scipy.stats.binom.sf(errors - 1, n, usual[inside].mean()))

    while masks and len(chosen) < _MOST_SPOTS:
        p_values = [p_value(mask, left) for _, mask in masks]
        if min(p_values) > _BY_CHANCE:
            break
        chosen.append(masks[np.argmin(p_values)])
        left &= ~chosen[-1][1]
    table, members, left = list[Any](), [], np.ones(len(rows), bool)
    for facts, mask in chosen:
        if p_value(mask, left & ~finding) <= _BY_CHANCE / len(chosen):
            members.append(mask & left)
            left = left & ~mask
            inside, rest = rows[members[-1] & ~finding], rows[left & ~finding]
            accuracy = share(inside.right, inside.group)[:3]
            table.append((len(members), *facts, members[-1].sum(), *accuracy, rest.right.mean()))
    columns = ["spot", "trait", "side", "limit", "n", "accuracy", "accuracy_low", "accuracy_high", "others"]
    return pd.DataFrame(table, columns=columns), members


def _errors(rows: pd.DataFrame) -> tuple[int, int]:
    """How many are wrong, and of how many, where a group counts as one."""
    n = int(effective_size(rows.group))
    return round((~rows.right).mean() * n), n
