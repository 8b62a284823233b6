"""What an error model learns from: labelled inputs, and transformed copies of them that make the network err."""

from collections.abc import Mapping, Sequence

import numpy as np

from neuroprofile.arrays import Rows, child_seed, end_to_end, evenly
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.families import Family
from neuroprofile.changes.kinds import AS_GIVEN
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.error_model.encoding import Encoder, Encoding
from neuroprofile.stats.robustness import UNCHANGED

MAX_COPIES_OF_AN_INPUT = 4  # in one family; further copies of the same input add little
MAX_SAMPLE_SIZE = 1000  # examples on which every augmentation is tried, at one forward pass each


class Examples:
    """Clean inputs followed by their transformed copies. No example is traced twice under one augmentation.

    Args:
        encoder: traces and encodes the examples.
        labels: (clean inputs,).
        sets: the name of a family with some copies, in pairs. The first is `UNCHANGED`, with the clean inputs.
        sample_size: how many examples to compare the augmentations on.

    Attributes:
        inputs: (examples, ...), perhaps computed only when read.
        originals: (examples,), the row of the clean example that each was made from. A clean one is its own.
        labels: (examples,).
        families: (examples,), each one's family by name, or `UNCHANGED`.
        strengths: (examples,), the size of each one's transformation.
        in_sample: (examples,), a mask of those that the augmentations are compared on.
        groups: (clean inputs,), numbered from 0. Inputs of one group, such as a patient, stay in one fold. By
            default each input is a group of its own.
    """

    def __init__(
        self, encoder: Encoder, labels: np.ndarray, sets: Sequence[tuple[str, Copies]], sample_size: int
    ) -> None:
        self.encoder = encoder
        self.inputs = end_to_end([copies.images for _, copies in sets])
        self.originals = np.concatenate([copies.places for _, copies in sets])
        self.labels = labels[self.originals]
        self.families = np.concatenate([np.full(len(copies.places), name) for name, copies in sets])
        self.strengths = np.concatenate([copies.changes.strength.abs() for _, copies in sets])
        rows = np.arange(len(self.labels))
        self.in_sample = np.isin(rows, evenly(rows, sample_size))
        self.groups = np.arange(len(labels))

        encodings = [
            encoder.of_trace(copies.trace) if copies.trace else encoder.of_inputs(copies.images)
            for _, copies in sets
        ]
        self._of_all = {AS_GIVEN: Encoding.joined(encodings)}
        self._of_sample = {AS_GIVEN: self._of_all[AS_GIVEN].some(self.in_sample)}

    @property
    def is_clean(self) -> np.ndarray:
        return self.families == UNCHANGED

    def encoding(self, augmentation: str = AS_GIVEN) -> Encoding:
        """That of all examples under one augmentation."""
        if augmentation not in self._of_all:
            sample = np.flatnonzero(self.in_sample)
            rest = np.flatnonzero(~self.in_sample)
            parts = [self.sample_encoding(augmentation)]
            if len(rest):
                parts.append(self.encoder.of_inputs(Rows(self.inputs, rest), augmentation))
            self._of_all[augmentation] = Encoding.joined(parts).some(
                np.argsort(np.concatenate([sample, rest]))
            )
        return self._of_all[augmentation]

    def sample_encoding(self, augmentation: str) -> Encoding:
        """That of the examples `in_sample` under one augmentation."""
        if augmentation not in self._of_sample:
            sample = Rows(self.inputs, np.flatnonzero(self.in_sample))
            self._of_sample[augmentation] = self.encoder.of_inputs(sample, augmentation)
        return self._of_sample[augmentation]


def with_copies(
    encoder: Encoder,
    split: Split,
    families: Mapping[str, Family],
    size: int,
    seed: int,
    traced: Mapping[str, Copies],
) -> Examples:
    """The inputs of `split`, and up to `size` transformed copies of them for each family.

    `traced` has copies whose traces are known already, by family or under `UNCHANGED`. They are used first, and only
    as many as are then lacking are drawn.
    """
    count = min(size, MAX_COPIES_OF_AN_INPUT * len(split))
    sets = [(UNCHANGED, traced.get(UNCHANGED) or Copies.unchanged(split))]
    for name, family in families.items():
        reused = evenly(range(len(traced[name].places)), count) if name in traced else []
        if reused:
            sets.append((name, traced[name].some(np.array(reused))))
        if n_lacking := count - len(reused):
            sets.append(
                (name, Copies.drawn(split, family, n_lacking, encoder.kind.fill, child_seed(seed, name)))
            )
    return Examples(encoder, split.labels, sets, sample_size=min(size, MAX_SAMPLE_SIZE))
