"""Accuracy under transformations: by family of transformation, by strength and by class.

The functions read a table of *outcomes*, which has a row for each test image, clean or transformed:

| Column | Holds |
|---|---|
| change | The name of the transformation's family, or `UNCHANGED` |
| strength | The transformation's parameter, which may be negative |
| source | The number of the clean image |
| group | The cluster of rows that are not independent, for the confidence intervals |
| label, prediction | Class indices |
| right | Whether the prediction is correct |
| was_right | Whether the prediction for the clean image is correct |
"""

import numpy as np
import pandas as pd

from neuroprofile.stats.estimates import Estimate, paired_difference, share

UNCHANGED = "unchanged"
FEWEST_IN_A_CLASS = 5  # images; an accuracy over fewer says next to nothing
MAX_STRENGTH_BINS = 6  # points on one family's curve, which keeps the chart readable
MIN_IMAGES_PER_BIN = 50  # on average; the 95% interval is then at most about 14 points to either side


def by_family(outcomes: pd.DataFrame) -> pd.DataFrame:
    """A row for each family, with the greatest `drop` first.

    `drop` is the accuracy of the same images before the transformation, minus their `accuracy` after it.
    """
    table = []
    for family, rows in outcomes[outcomes.change != UNCHANGED].groupby("change", sort=False):
        accuracy = share(rows.right, rows.group)
        drop = paired_difference(rows.was_right, rows.right, rows.group)
        table.append(
            {"change": family, "n": len(rows), **accuracy.columns("accuracy"), **drop.columns("drop")}
        )
    columns = ["change", "n", *Estimate().columns("accuracy"), *Estimate().columns("drop")]
    return pd.DataFrame(table, columns=columns).sort_values(
        "drop", ascending=False, kind="stable", ignore_index=True
    )


def by_strength(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Each family's curve of accuracy against strength, in a few bins. The clean images are at strength 0."""
    clean = outcomes[outcomes.change == UNCHANGED]
    clean_accuracy = share(clean.right, clean.group)
    points = []
    for family, rows in outcomes[outcomes.change != UNCHANGED].groupby("change", sort=False):
        points.append((family, 0.0, len(clean), *clean_accuracy[:3]))
        for in_bin in _strength_bins(rows):
            accuracy = reweighted(in_bin, clean_accuracy.value)
            points.append((family, in_bin.strength.mean(), len(in_bin), *accuracy[:3]))
    table = pd.DataFrame(points, columns=["change", "strength", "n", "accuracy", "low", "high"])
    curves = [curve.sort_values("strength") for _, curve in table.groupby("change", sort=False)]
    return pd.concat(curves) if curves else table


def _strength_bins(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """One family's outcomes, split into bins of neighbouring strengths. No bin has strengths of both signs."""
    by_sign = rows.groupby(rows.strength > 0)
    bins = []
    for _, side in by_sign:
        strengths = np.unique(side.strength)
        max_bins = min(len(strengths), MAX_STRENGTH_BINS // by_sign.ngroups)
        n_bins = np.clip(len(side) // MIN_IMAGES_PER_BIN, 1, max_bins)
        for neighbours in np.array_split(strengths, n_bins):
            bins.append(side[side.strength.isin(neighbours)])
    return bins


def by_class(outcomes: pd.DataFrame) -> pd.DataFrame:
    """A row for each class that has enough images, with the lowest clean `accuracy` first.

    `taken_for` is the class's commonest wrong prediction. `changed` is its accuracy under all transformations
    together, and a column for each family follows.
    """
    transformed = outcomes[outcomes.change != UNCHANGED]
    positions_by_class = transformed.groupby("label").indices
    table = []
    for k, clean in outcomes[outcomes.change == UNCHANGED].groupby("label"):
        if len(clean) < FEWEST_IN_A_CLASS:
            continue
        accuracy = share(clean.right, clean.group)
        commonest_errors = clean.prediction[~clean.right].mode()
        row = {
            "class": k,
            "n": len(clean),
            "taken_for": commonest_errors.get(0),
            **accuracy.columns("accuracy"),
        }

        of_class = transformed.iloc[positions_by_class.get(k, [])]
        for column, rows in [("changed", of_class), *of_class.groupby("change")]:
            if len(rows) >= FEWEST_IN_A_CLASS:
                row[column] = _post_stratified_accuracy(rows, accuracy.value)
        table.append(row)

    families = transformed.change.unique()
    columns = ["class", "n", "accuracy", "accuracy_low", "accuracy_high", "taken_for", "changed", *families]
    classes = pd.DataFrame(table, columns=columns).astype({"taken_for": "Int64"})
    return classes.sort_values("accuracy", kind="stable", ignore_index=True)


def mildest(failures: pd.DataFrame, confidences: pd.Series) -> np.ndarray:
    """The index labels of one example to show for each family: its failure at the least strength.

    Ties go to an image that is not shown already, and then to the one that the model was most confident of.

    Args:
        failures: the outcomes of misclassified transformed images.
        confidences: the model's confidence in each clean image, indexed by source.
    """
    chosen: list[int] = []
    for _, rows in failures.groupby("change", sort=False):
        already_shown = rows.source.isin(failures.source.loc[chosen])
        confidence = rows.source.map(confidences)
        order = np.lexsort((-confidence, already_shown, rows.strength.abs()))  # the last key counts most
        chosen.append(rows.index[order[0]])
    return np.array(chosen, np.int64)


def reweighted(rows: pd.DataFrame, accuracy_before: float) -> Estimate:
    """The post-stratified accuracy of some transformed images, with their Wilson interval shifted to match.

    `accuracy_before` is the accuracy on all clean images, of which `rows` transform only a sample.
    """
    observed = share(rows.right, rows.group)
    if observed.left_out:
        return observed
    value = _post_stratified_accuracy(rows, accuracy_before)
    low, high = np.clip(np.array([observed.low, observed.high]) - observed.value + value, 0, 1)
    return Estimate(value=value, low=low, high=high)


def _post_stratified_accuracy(rows: pd.DataFrame, accuracy_before: float) -> float:
    """a P(right | was right) + (1 - a) P(right | was wrong), where a is the accuracy on all clean images.

    Without this, a sample that happens to hold easy images would seem to gain from the transformation.
    """
    accuracy_after = rows.groupby("was_right").right.mean()
    still_right = accuracy_after.get(True, rows.right.mean())
    newly_right = accuracy_after.get(False, 0.0)
    return accuracy_before * still_right + (1 - accuracy_before) * newly_right
