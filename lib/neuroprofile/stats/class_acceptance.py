"""What a threshold does to each class.

A limit on the error rate over all accepted predictions says little of a rare class. With 3% defects, two thirds of
them can be accepted as faultless while only 2% of the accepted predictions are wrong.
"""

import math

import numpy as np
import pandas as pd
import scipy

from neuroprofile.stats.estimates import effective_size, share

MEASURES = ("accepted", "wrong", "missed")
# A class is far over the target from this multiple of it on. ResNet-20's hardest class in CIFAR-10 reaches 2.6.
FAR_OVER = 4
SIGNIFICANCE = 0.05  # for all classes together


def by_class(rows: pd.DataFrame, n_classes: int, max_error: float) -> pd.DataFrame:
    """A row for each class, in order, with the `MEASURES` and their intervals.

    Args:
        rows: predictions, with the columns label, prediction, accepted and group.
        n_classes: the number of the model's outputs.
        max_error: the target error rate of the threshold that decided `accepted`.

    Returns:
        A table with these columns. A share of no predictions is NaN.

        - class, members, predicted: its index, how many inputs belong to it, and how many are predicted as it.
        - accepted: the coverage among the predictions of the class.
        - wrong: the error rate among the accepted predictions of the class.
        - missed: the share of its members that are accepted under another class.
        - mostly: the commonest true class behind the errors that `wrong` counts.
        - often_wrong, often_missed: whether that share is at least `FAR_OVER` times `max_error`, and is significantly
          above `max_error` by an exact binomial test with Bonferroni's correction.
    """
    labels = rows.label.to_numpy()
    predictions = rows.prediction.to_numpy()
    groups = rows.group.to_numpy()
    is_accepted = rows.accepted.to_numpy()
    is_accepted_error = is_accepted & (labels != predictions)
    level = SIGNIFICANCE / (2 * n_classes)

    table = []
    for label in range(n_classes):
        is_member = labels == label
        is_predicted = predictions == label
        row = {"class": label, "members": is_member.sum(), "predicted": is_predicted.sum()}
        row |= share(is_accepted[is_predicted], groups[is_predicted]).columns("accepted")
        for name, among in (("wrong", is_predicted & is_accepted), ("missed", is_member)):
            row |= share(is_accepted_error[among], groups[among]).columns(name)
            row[f"often_{name}"] = _is_far_over(is_accepted_error[among], groups[among], max_error, level)
        true_classes = labels[is_accepted_error & is_predicted]
        row["mostly"] = np.bincount(true_classes).argmax() if len(true_classes) else None
        table.append(row)
    return pd.DataFrame(table).astype({"mostly": "Int64"})


def _is_far_over(errors: np.ndarray, groups: np.ndarray, max_error: float, level: float) -> bool:
    """Whether the share of `errors` is far over `max_error`. The test counts each of the `groups` as one input."""
    if not errors.any() or errors.mean() < FAR_OVER * max_error:
        return False
    n = int(effective_size(groups))
    n_errors = math.floor(errors.sum() * n / len(errors))
    return bool(scipy.stats.binom.sf(n_errors - 1, n, max_error) <= level)
