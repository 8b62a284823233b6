"""Labelled examples of failure: images and changed copies of them, each traced when first needed."""

import copy
from collections.abc import Mapping

import numpy as np

from neuroprofile.arrays import Rows, end_to_end, evenly
from neuroprofile.changes.families import Family
from neuroprofile.changes.sampling import UNCHANGED, at_random
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.errors.reading import Reading
from neuroprofile.detectors.errors.viewer import Viewer
from neuroprofile.detectors.errors.views import AS_GIVEN
from neuroprofile.seeds import child_seed

_COPIES_OF_AN_IMAGE = 4  # in one family, at most
_TRIAL_SIZE = 1000


class Examples:
    """Every image of `split`, and then `size` changed copies for each family.

    `sources`, `labels` and `families` have an entry for each. A source is the row of the unchanged example.
    `images` has them all, even after `without`.
    """

    def __init__(
        self,
        viewer: Viewer,
        split: Split,
        families: Mapping[str, Family],
        size: int,
        seed: int,
        description: str | None = None,
    ) -> None:
        sources, images = {UNCHANGED: np.arange(len(split))}, [split.images]
        for name, family in families.items():
            count = min(size, _COPIES_OF_AN_IMAGE * len(split))
            sources[name], changed = at_random(split, family, count, viewer.fill, child_seed(seed, name))
            images.append(changed)
        self.sources = np.concatenate(list(sources.values()))
        self.labels = split.labels[self.sources]
        self.families = np.repeat(list(sources), [*map(len, sources.values())])
        self.viewer, self.n_sources, self.images = viewer, len(split), end_to_end(images)
        self._description, self._kept = description, np.ones(len(self.sources), bool)
        self._trial = np.isin(
            np.arange(len(self._kept)), evenly(range(len(self._kept)), min(size, _TRIAL_SIZE))
        )
        self._readings: dict[str, Reading] = {}
        self._tried: dict[str, np.ndarray] = {}

    def without(self, family: str) -> "Examples":
        """The others, which share their traces with these."""
        other, staying = copy.copy(self), self.families != family
        other.sources, other.labels = self.sources[staying], self.labels[staying]
        other.families, other._kept = self.families[staying], self._kept.copy()
        other._kept[self._kept] = staying
        return other

    def reading(self, view: str = AS_GIVEN) -> Reading:
        if view not in self._readings:
            description = self._description and f"{self._description}, {view}"
            self._readings[view] = self.viewer.read(self.images, view, description)
        return self._readings[view].some(slice(None) if self._kept.all() else self._kept)

    def trial_logits(self, view: str) -> np.ndarray:
        """Of a sample that is enough to choose views on, and whose labels are `trial_labels`."""
        if view == AS_GIVEN:
            return self.reading().logits[self._trial[self._kept]]
        if view not in self._tried:
            self._tried[view] = self.viewer.read(Rows(self.images, np.flatnonzero(self._trial)), view).logits
        return self._tried[view][self._kept[self._trial]]

    @property
    def trial_labels(self) -> np.ndarray:
        return self.labels[self._trial[self._kept]]
