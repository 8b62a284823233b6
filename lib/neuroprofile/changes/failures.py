"""The search for each image's mildest failing change."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import MOST_VALUES_HELD, Array, as_images, batches
from neuroprofile.changes.changed import Changed
from neuroprofile.changes.families import Batch, Combination, Family, Ladder
from neuroprofile.changes.geometric import Fill, require_fill
from neuroprofile.changes.walk import Flagger, Walk, traced
from neuroprofile.checks import output_indices
from neuroprofile.data.dataset import Split
from neuroprofile.data.framing import framed
from neuroprofile.models.classifier import Classifier
from neuroprofile.progress import progress
from neuroprofile.trace import Traceable, require_traceable

_CHUNK_VALUES = 2**22  # pixel values in the images that are searched together


@dataclass(frozen=True)
class Failures:
    """What a search found. `failed` has a flag for each image `tried`; the rest, an entry for each failure."""

    family: Family
    tried: Split
    failed: np.ndarray
    table: pd.DataFrame  # source, label, prediction and the change
    images: Array  # after the change
    steps: np.ndarray  # the change's row in the grid

    @classmethod
    def of(
        cls,
        family: Family,
        tried: Split,
        failed: np.ndarray,
        steps: np.ndarray,
        predictions: np.ndarray,
        fill: Fill,
    ) -> "Failures":
        """With images that are made when they are read."""
        origin, changes = (
            tried[failed],
            family.grid(tried.images.shape[1:]).iloc[steps].reset_index(drop=True),
        )
        table = pd.DataFrame({"source": origin.rows, "label": origin.labels, "prediction": predictions})
        images = Changed(origin, family, changes, fill, places=np.flatnonzero(failed))
        return cls(family, tried, failed, table.join(changes), images, steps)

    @property
    def origin(self) -> Split:
        return self.tried[self.failed]

    def examples(self, most: int = 10) -> pd.DataFrame:
        """The first failure of each of the first classes to fail, with its image "before" and "after"."""
        first = self.table.groupby("label").head(1).head(most).sort_values("label")
        places = first.index.to_numpy()
        return first.assign(before=list(self.origin.images[places]), after=list(self.images[places]))

    def curves(self) -> pd.DataFrame:
        """The share of images that fail at or under each strength: by class, and as class -1 for all."""
        levels = np.unique(np.append(self.family.grid(self.tried.images.shape[1:]).strength.abs(), 0))
        tables = []
        for k in (-1, *np.unique(self.tried.labels)):
            own = self.table.strength[(self.table.label == k) | (k < 0)]
            n = int(((self.tried.labels == k) | (k < 0)).sum())
            rates = np.searchsorted(np.sort(own.abs()), levels, side="right") / max(1, n)
            tables.append(pd.DataFrame({"class": k, "strength": levels, "n": n, "failure_rate": rates}))
        return pd.concat(tables, ignore_index=True)


def find_failures(
    net: Traceable, images: Any, labels: Any, family: Family, *, approximate: bool = False, fill: Fill = 0.0
) -> pd.DataFrame:
    """The mildest change of `family` that turns each correct prediction wrong.

    Returns a row per failing image: source (its row in `images`), label, prediction, rotate, shift_x,
    shift_y, scale_x and scale_y, and for a family that moves no pixel its strength. `net` is anything with a
    `trace(images)` method. `fill` is the value of pixels that come in from outside the image,
    or "reflect".

    With `approximate`, a coarse pass decides where a fine one looks. Each row is still a real failure, but
    some images may be missed or get a stronger change; the table's `attrs["approximate"]` says so.
    """
    images = as_images(images)
    require_fill(fill)
    require_traceable(net)
    if not isinstance(family, Family):
        raise ValueError(f"family must be a family of changes, such as Rotation(), not {family!r}.")
    if isinstance(net, Classifier):
        images = framed(images, net.preprocess.framing)
    n_classes = traced(net, images[:1]).logits.shape[1] if len(images) else 0
    tried = Split(images, output_indices(labels, len(images), n_classes), np.arange(len(images)))
    table = search(net, tried, family, approximate=approximate, fill=fill, keep_images=False).table
    table = table if isinstance(family, Ladder) else table.drop(columns="strength")
    table.attrs["approximate"] = bool(approximate)
    return table


def search(net: Traceable, tried: Split, family: Family, **options: Any) -> Failures:
    """Each image's mildest failure, flagged or not. The `options` are those of `search_past`."""
    return search_past({"": None}, net, tried, family, **options)[""]


def search_past(
    flaggers: Mapping[str, Flagger | None],
    net: Traceable,
    tried: Split,
    family: Family,
    *,
    fill: Fill,
    approximate: bool = False,
    keep_images: bool = True,
    description: str | None = None,
) -> dict[str, Failures]:
    """For each flagger, each image's mildest failure that it misses. Images that are wrong already have none.

    Without `keep_images`, or if they are too many to hold, the changed images are made again whenever they
    are read.
    """
    keep_images = keep_images and math.prod(tried.images.shape) <= MOST_VALUES_HELD
    family = family.suited(tried.images)
    grid = family.grid(tried.images.shape[1:])
    # A combination is a thin sample already: its changes lie too far apart to stand in for each other.
    approximate = approximate and not isinstance(family, Combination)
    chosen, predictions = np.empty((2, len(flaggers), len(tried)), np.int64)
    kept = [[np.empty((0, *tried.images.shape[1:]), np.float32)] for _ in flaggers]
    with progress(description, len(tried)) as bar:
        for part in batches(tried.images.shape, _CHUNK_VALUES):
            batch = Batch(np.asarray(tried.images[part]), np.r_[part], tried.labels[part], fill)
            walk = Walk(net, batch, family, grid, list(flaggers.values()), keep_images)
            walk.coarse_then_fine() if approximate else walk.exact()
            chosen[:, part], predictions[:, part] = walk.chosen, walk.predictions
            for goal, changed in enumerate(walk.changed):
                kept[goal].append(changed[walk.chosen[goal] < len(grid)])
            bar.update(len(batch.rows))

    def failures(goal: int) -> Failures:
        failed = chosen[goal] < len(grid)
        found = Failures.of(family, tried, failed, chosen[goal, failed], predictions[goal, failed], fill)
        return replace(found, images=np.concatenate(kept[goal])) if keep_images else found

    return {name: failures(goal) for goal, name in enumerate(flaggers)}
