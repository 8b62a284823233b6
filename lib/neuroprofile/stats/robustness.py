"""Accuracy under change: by family, by strength and by class. Each function takes a table of outcomes.

That has a row for each test image, unchanged or changed, with the columns change, source, group (rows of
which count as one), label, prediction, right, was_right (before the change) and strength.
"""

import numpy as np
import pandas as pd

from neuroprofile.stats.estimates import Estimate, paired_difference, share

UNCHANGED = "unchanged"
FEWEST_IN_A_CLASS = 5
_MOST_BINS, _FEWEST_IN_A_BIN = 6, 50


def by_family(outcomes: pd.DataFrame) -> pd.DataFrame:
    """The worst first. `drop` is the accuracy that the same images had before the change, less that after it."""
    table = []
    for name, rows in outcomes[outcomes.change != UNCHANGED].groupby("change", sort=False):
        drop = paired_difference(rows.was_right, rows.right, rows.group)
        accuracy = share(rows.right, rows.group)
        table.append({"change": name, "n": len(rows), **accuracy.columns("accuracy"), **drop.columns("drop")})
    return pd.DataFrame(table).sort_values("drop", ascending=False, kind="stable", ignore_index=True)


def by_strength(outcomes: pd.DataFrame) -> pd.DataFrame:
    """A few bins of strength for each family, and strength 0 for the unchanged images."""
    unchanged, table = outcomes[outcomes.change == UNCHANGED], list[tuple]()
    before = share(unchanged.right, unchanged.group)
    for name, rows in outcomes[outcomes.change != UNCHANGED].groupby("change", sort=False):
        table.append((name, 0.0, len(unchanged), *before[:3]))
        sides = [side for _, side in rows.groupby(rows.strength > 0)]
        for side in sides:
            levels = np.unique(side.strength)
            count = np.clip(len(side) // _FEWEST_IN_A_BIN, 1, min(len(levels), _MOST_BINS // len(sides)))
            for span in np.array_split(levels, count):
                some = side[side.strength.isin(span)]
                table.append((name, some.strength.mean(), len(some), *reweighted(some, before.value)[:3]))
    curves = pd.DataFrame(table, columns=["change", "strength", "n", "accuracy", "low", "high"])
    return pd.concat([rows.sort_values("strength") for _, rows in curves.groupby("change", sort=False)])


def by_class(outcomes: pd.DataFrame) -> pd.DataFrame:
    """The classes that have enough images, the weakest first, with their accuracy under each family and under all."""
    changed, table = outcomes[outcomes.change != UNCHANGED], []
    families, copies = list(changed.change.unique()), changed.groupby("label").indices
    for k, rows in outcomes[outcomes.change == UNCHANGED].groupby("label"):
        if len(rows) < FEWEST_IN_A_CLASS:
            continue
        before, mistakes = share(rows.right, rows.group), rows.prediction[~rows.right].mode()
        own = changed.iloc[copies.get(k, [])]
        groups = {"changed": own} | dict(list(own.groupby("change")))
        under = {name: _scaled(x, before.value) for name, x in groups.items() if len(x) >= FEWEST_IN_A_CLASS}
        taken_for = mistakes.iloc[0] if len(mistakes) else None
        figures = before.columns("accuracy") | under
        table.append({"class": k, "n": len(rows), "taken_for": taken_for, **figures})
    columns = ["class", "n", "accuracy", "accuracy_low", "accuracy_high", "taken_for", "changed", *families]
    classes = pd.DataFrame(table, columns=columns).astype({"taken_for": "Int64"})
    return classes.sort_values("accuracy", kind="stable", ignore_index=True)


def mildest(failures: pd.DataFrame, confidences: pd.Series) -> np.ndarray:
    """The index of one mildest failure of each family: of an image that the model was surest of, and if
    possible one that is not shown already. `confidences` are by source."""
    chosen: dict[int, int] = {}
    for _, rows in failures.groupby("change", sort=False):
        shown, sureness = rows.source.isin(chosen.values()), rows.source.map(confidences)
        row = rows.index[np.lexsort((-sureness, shown, rows.strength.abs()))[0]]
        chosen[row] = rows.source[row]
    return np.array(list(chosen), np.int64)


def reweighted(rows: pd.DataFrame, accuracy_before: float) -> Estimate:
    """The accuracy of changed copies as `_scaled` gives it, with their interval moved along."""
    if (seen := share(rows.right, rows.group)).left_out:
        return seen
    value = _scaled(rows, accuracy_before)
    return Estimate(value, *np.clip([seen.low - seen.value + value, seen.high - seen.value + value], 0, 1))


def _scaled(rows: pd.DataFrame, accuracy_before: float) -> float:
    """What these changes would leave of all the images' accuracy.

    A sample that happens to hold easy images would otherwise seem to gain from the change.
    """
    after = rows.groupby("was_right").right.mean()
    kept, gained = after.get(True, rows.right.mean()), after.get(False, 0.0)
    return accuracy_before * kept + (1 - accuracy_before) * gained
