"""Labels as a reviewer writes them."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from neuroprofile.data.labels import as_numbers, encode_labels
from neuroprofile.data.tables import cell_text
from neuroprofile.detectors.tuning import NO_CLASS
from neuroprofile.display import listed

UNLABELLED = -3  # in place of a label; -1 is the label of an out-of-distribution input
_OOD_LABELS = ("ood", "-1", "-1.0")


def label_indices(
    values: np.ndarray,
    class_names: list[str],
    sources: Sequence[object],
    origin: str,
    describe: Callable[[object], str] = repr,
) -> np.ndarray:
    """Any mix of class names, indices, "OOD" and blanks, as output indices, `NO_CLASS` or `UNLABELLED`.

    A message calls the labels `origin`, and an input by what `describe` makes of its entry in `sources`.
    """
    codes, distinct = pd.factorize(values)
    texts = np.array([cell_text(value).strip() for value in distinct], str)
    is_ood = np.isin(np.char.lower(texts), _OOD_LABELS) & ~np.isin(texts, class_names)
    is_class = (texts != "") & ~is_ood
    is_number = ~np.isnan(as_numbers(texts))
    labels = np.where(is_ood, NO_CLASS, UNLABELLED)
    # Numbers are read together, since they are names only if all of them are.
    for group in (np.flatnonzero(is_class & is_number), np.flatnonzero(is_class & ~is_number)):
        indices = _indices(distinct[group], class_names)
        if indices is None:
            code = next((code for code in group if _indices(distinct[[code]], class_names) is None), group[0])
            source = sources[int((codes == code).argmax())]
            raise ValueError(
                f"In {origin}, {describe(source)} has the label "
                f"{str(texts[code])!r}, which does not match exactly one class. A label is a class name "
                f"({listed(map(repr, class_names), 12)}), an index from 0 to {len(class_names) - 1}, or "
                "'OOD' for an out-of-distribution input."
            )
        labels[group] = indices
    return np.append(labels, UNLABELLED)[codes]  # a missing value has the code -1


def _indices(values: np.ndarray, class_names: list[str]) -> np.ndarray | None:
    """Those of some class names or indices, or None if any fits no class."""
    if not len(values):
        return np.empty(0, int)
    try:
        return encode_labels(np.asarray(values, object), class_names, "")["labels"]
    except ValueError:
        return None
