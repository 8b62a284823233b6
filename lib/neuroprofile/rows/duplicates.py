"""Finding test rows that are copies of a training row or of another test row."""

import hashlib

import numpy as np

from neuroprofile.arrays import Array, batches, evenly
from neuroprofile.data.dataset import Split
from neuroprofile.data.duplicates import Duplicates

SAMPLE_SIZE = 1000  # distinct rows, on which the features are judged
# A feature that has a value of its own in this share of those rows is a measurement, and not a category or a count.
MIN_DISTINCT_SHARE = 0.5


def find_duplicates(test: Split, train: Split | None) -> Duplicates:
    """Identical rows are duplicates only in a table that has a continuous feature.

    Where every feature is a category or a count, different cases often have equal rows. Leaving those out would
    take the commonest cases from the test set, and so bias its accuracy.
    """
    keys = _keys(test.images)
    if not _has_continuous_feature(test.images, keys):
        return Duplicates.of_equal_keys(range(len(test)), test.labels)
    if train is None:
        return Duplicates.of_equal_keys(keys, test.labels)
    return Duplicates.of_equal_keys(keys, test.labels, _keys(train.images), train.labels)


def _keys(rows: Array) -> list[bytes]:
    """A hash of each row's values. Adding 0 turns -0.0 into 0.0."""
    keys = []
    for part in batches(rows.shape):
        keys += [
            hashlib.blake2b(row.tobytes(), digest_size=16).digest()
            for row in rows[part].astype(np.float32) + 0
        ]
    return keys


def _has_continuous_feature(rows: Array, keys: list[bytes]) -> bool:
    one_of_each = sorted({key: position for position, key in enumerate(keys)}.values())
    sample = rows[np.array(evenly(one_of_each, SAMPLE_SIZE))]
    ordered = np.sort(sample.reshape(len(sample), -1), axis=0)
    n_values = 1 + (ordered[1:] != ordered[:-1]).sum(axis=0)
    return bool(n_values.max() > MIN_DISTINCT_SHARE * len(sample))
