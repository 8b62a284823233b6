"""The result of a search for duplicates in a test set. Each kind of input has its own way of finding them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from neuroprofile.display import counted

IN_TRAINING = -1  # in `Duplicates.originals`
FEWEST_UNSEEN = 10  # with fewer left, the training set was probably given as the test set


@dataclass(frozen=True)
class Duplicates:
    """The test inputs to leave out, each with the input that it is a copy of.

    Attributes:
        n_test: the number of test inputs that were checked.
        pairs: a row for each duplicate. `position` is its index among the test inputs. `match_position` is the
            index of its match in `match_set`, which is "train" or "test". `label` and `match_label` are the labels
            of the two, and `identical` says whether they are exactly equal. A match is never left out itself.
    """

    n_test: int
    pairs: pd.DataFrame

    @classmethod
    def of_equal_keys(
        cls,
        test_keys: Sequence[Hashable],
        test_labels: np.ndarray,
        train_keys: Sequence[Hashable] = (),
        train_labels: Sequence[int] | np.ndarray = (),
    ) -> Self:
        """For inputs that are duplicates if their keys are equal. The first with a key is the match of the others."""
        first_with_key: dict[Hashable, tuple[str, int, int]] = {}
        for position, key in enumerate(train_keys):
            first_with_key.setdefault(key, ("train", position, train_labels[position]))
        pairs = []
        for position, key in enumerate(test_keys):
            if key in first_with_key:
                pairs.append((position, test_labels[position], *first_with_key[key], True))
            else:
                first_with_key[key] = ("test", position, test_labels[position])
        types = {
            "position": int,
            "label": int,
            "match_set": object,
            "match_position": int,
            "match_label": int,
            "identical": bool,
        }
        return cls(n_test=len(test_keys), pairs=pd.DataFrame(pairs, columns=list(types)).astype(types))

    @property
    def is_kept(self) -> np.ndarray:
        """(n_test,): whether each test input stays."""
        return ~np.isin(np.arange(self.n_test), self.pairs.position)

    @property
    def originals(self) -> np.ndarray:
        """(n_test,): the position of each input's match, or `IN_TRAINING`. A kept input has its own position."""
        originals = np.arange(self.n_test)
        in_training = self.pairs.match_set == "train"
        originals[self.pairs.position] = np.where(in_training, IN_TRAINING, self.pairs.match_position)
        return originals

    def require_unseen(self, noun: str) -> None:
        """Refuse a test set of which too little is left without the training inputs. `noun` is what one is called."""
        n_trained_on = (self.pairs.match_set == "train").sum()
        if n_trained_on and self.n_test - n_trained_on < FEWEST_UNSEEN:
            raise ValueError(
                f"Of {self.n_test:,} test {noun}s, {n_trained_on:,} are also training "
                f"{noun}s. Use a test set that the model was not trained on. To keep the "
                "duplicates in an audit or a run, add --despite repeats."
            )

    def notes(self, noun: str) -> list[str]:
        """Sentences that tell the user how many inputs were left out, and why. `noun` is what one is called."""
        notes = []
        for match_set, reason in [
            ("train", f"is also a training {noun}"),
            ("test", "is a duplicate of another"),
        ]:
            count = (self.pairs.match_set == match_set).sum()
            if count:
                notes.append(f"Left out: {counted(count, f'test {noun}')}, as each {reason}.")
        n_conflicts = (self.pairs.label != self.pairs.match_label).sum()
        if n_conflicts:
            notes.append(
                f"In {counted(n_conflicts, 'pair')} of duplicates, the same {noun} has two labels. Check those "
                "labels. A duplicate that stays in the test set is counted once, with its first label."
            )
        return notes
