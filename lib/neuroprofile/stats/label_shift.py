"""Label shift: the classes come in new shares, while the inputs of each class stay as they were."""

import numpy as np

N_ITERATIONS = 30  # of expectation maximisation, which needs few unless the classifier is nearly useless


def class_weights(labels: np.ndarray, predictions: np.ndarray, new_predictions: np.ndarray) -> np.ndarray:
    """For each held-out input, its class's new share over its old one.

    The new shares are those under which the held-out confusion matrix best explains the new predictions. That is
    black-box shift estimation (Lipton, Wang and Smola, 2018), solved by expectation maximisation (Saerens, Latinne and
    Decaestecker, 2002), which never gives a negative share.

    Args:
        labels: (held-out inputs,), their true classes.
        predictions: (held-out inputs,).
        new_predictions: (new inputs,).
    """
    n_classes = 1 + max(predictions.max(), new_predictions.max())
    new_shares = np.bincount(new_predictions, minlength=n_classes) / len(new_predictions)
    classes = np.unique(labels, return_inverse=True)[1]
    # The confusion matrix, as its cells that are not empty.
    cells, cell_counts = np.unique(classes * n_classes + predictions, return_counts=True)
    cell_class, cell_prediction = np.divmod(cells, n_classes)
    class_counts = np.bincount(classes)

    weights = np.ones(len(class_counts))
    for _ in range(N_ITERATIONS):
        masses = cell_counts * weights[cell_class]
        # Each prediction's new share is divided among the true classes that explain it.
        explained = masses / np.bincount(cell_prediction, masses)[cell_prediction].clip(1e-300)
        true_shares = np.bincount(cell_class, explained * new_shares[cell_prediction])
        weights = true_shares * len(labels) / class_counts
    return weights[classes]


def weighted_threshold(scores: np.ndarray, wrong: np.ndarray, weights: np.ndarray, max_error: float) -> float:
    """The highest score up to which the weighted error rate, plus one standard error, is within `max_error`, or 0.

    All three arrays are (held-out inputs,). The standard error counts one more error than was seen.
    """
    order = np.argsort(scores)
    weights = weights[order]
    errors = weights * wrong[order]
    margins = np.sqrt((errors**2).cumsum() + weights.max() ** 2)
    is_safe = errors.cumsum() + margins < max_error * weights.cumsum()
    return float(scores[order][is_safe].max(initial=0.0))
