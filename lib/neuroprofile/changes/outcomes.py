"""Tables of what a network answered, with a row for each image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array
from neuroprofile.changes.families import Family, Ladder
from neuroprofile.changes.geometric import Change, Fill
from neuroprofile.changes.sampling import at_random
from neuroprofile.data.dataset import Split
from neuroprofile.data.image_set import file_names
from neuroprofile.trace import Trace


class Copies(NamedTuple):
    """Test images after a change each. `places` are their rows in the split, and `changes` words each one."""

    places: np.ndarray
    images: Array
    changes: pd.DataFrame

    @classmethod
    def unchanged(cls, split: Split) -> "Copies":
        places = np.arange(len(split))
        return cls(places, split.images, pd.DataFrame({"strength": 0.0, "how": ""}, index=places))

    @classmethod
    def drawn(cls, split: Split, family: Family, count: int, fill: Fill, seed: int) -> "Copies":
        places, images = at_random(split, family, count, fill, seed)
        rows = pd.DataFrame(images.changes, columns=[*Change._fields, "strength"])
        return cls(places, images, pd.DataFrame({"strength": rows.strength, "how": in_words(rows, family)}))


def outcomes_of(copies: Copies, trace: Trace, split: Split, files: Sequence[str] | None) -> pd.DataFrame:
    sources, labels = split.rows[copies.places], split.labels[copies.places]
    answers = {
        "source": sources,
        "file": file_names(files, sources),
        "label": labels,
        "prediction": trace.predictions,
        "right": trace.predictions == labels,
        "confidence": trace.probabilities.max(axis=1),
    }
    return pd.DataFrame(answers).join(copies.changes)


def in_words(changes: pd.DataFrame, family: Family) -> list[str]:
    def worded(row: Any) -> str:
        return family.worded(row.strength) if isinstance(family, Ladder) else str(Change.of(row))

    return [worded(row) for row in changes.itertuples()]
