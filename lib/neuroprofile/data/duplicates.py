"""The result of a search for duplicates in a test set. Each kind of input has its own way of finding them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from neuroprofile.display import counted

IN_TRAINING = -1  # in `Duplicates.originals`
FEWEST_UNSEEN_IMAGES = 10  # with fewer left, the training set was probably given as the test set


@dataclass(frozen=True)
class Duplicates:
    """The test images to leave out, each with the image that it is a copy of.

    Attributes:
        n_test: the number of test images that were checked.
        pairs: a row for each duplicate. `position` is its index among the test images. `match_position` is the
            index of its match in `match_set`, which is "train" or "test". `label` and `match_label` are the labels
            of the two, and `identical` says whether all their pixels are equal. A match is never left out itself.
    """

    n_test: int
    pairs: pd.DataFrame

    @property
    def is_kept(self) -> np.ndarray:
        """(n_test,): whether each test image stays."""
        return ~np.isin(np.arange(self.n_test), self.pairs.position)

    @property
    def originals(self) -> np.ndarray:
        """(n_test,): the position of each image's match, or `IN_TRAINING`. A kept image has its own position."""
        originals = np.arange(self.n_test)
        in_training = self.pairs.match_set == "train"
        originals[self.pairs.position] = np.where(in_training, IN_TRAINING, self.pairs.match_position)
        return originals

    def require_unseen_images(self) -> None:
        """Refuse a test set of which too few images are left once the training images are taken out."""
        n_trained_on = (self.pairs.match_set == "train").sum()
        if n_trained_on and self.n_test - n_trained_on < FEWEST_UNSEEN_IMAGES:
            raise ValueError(
                f"Of {self.n_test:,} test images, {n_trained_on:,} are also training images. "
                "Test on other images. An audit or a run keeps them under --despite repeats."
            )

    def notes(self) -> list[str]:
        """Sentences that tell the user how many images were left out, and why."""
        notes = []
        for match_set, reason in [("train", "is also a training image"), ("test", "repeats another")]:
            count = (self.pairs.match_set == match_set).sum()
            if count:
                notes.append(f"Left out: {counted(count, 'test image')}, as each {reason}.")
        n_conflicts = (self.pairs.label != self.pairs.match_label).sum()
        if n_conflicts:
            notes.append(
                f"In {counted(n_conflicts, 'pair')} of duplicates, the same picture has two labels. "
                "Check them: a picture that stays in the test set counts once, under its first label."
            )
        return notes
