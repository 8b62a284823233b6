"""The search for each input's mildest failure: the mildest transformation that turns a correct prediction wrong."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neuroprofile.arrays import MOST_VALUES_HELD, Array, batches, working_dtype
from neuroprofile.changes.copies import TransformedInputs
from neuroprofile.changes.families import Batch, Family, Fill, StrengthFamily, require_fill
from neuroprofile.changes.grid_search import Flagger, GridSearch, values_in
from neuroprofile.changes.kinds import kind_for
from neuroprofile.checks import output_indices
from neuroprofile.data.dataset import Split
from neuroprofile.display import progress
from neuroprofile.trace import Trace, Traceable, require_traceable

ALL_CLASSES = -1  # in a table's column "class"
VALUES_IN_A_CHUNK = 2**22  # of the inputs that are searched together: 16 MB as float32


@dataclass(frozen=True)
class Failures:
    """What a search found.

    Attributes:
        family: the family that was searched.
        tried: the inputs that were searched.
        failed: (tried,), whether the search found a failure of each.
        table: a row for each failure, with source, label, prediction and the columns of the family's grid.
        images: (failures, ...), the transformed inputs that fail.
        steps: (failures,), the row of the grid that each fails under.
    """

    family: Family
    tried: Split
    failed: np.ndarray
    table: pd.DataFrame
    images: Array
    steps: np.ndarray

    @classmethod
    def of(
        cls,
        family: Family,
        tried: Split,
        failed: np.ndarray,
        steps: np.ndarray,
        predictions: np.ndarray,
        fill: Fill,
    ) -> Self:
        """From the `steps` and the wrong `predictions` of the inputs that `failed`. `images` is then a lazy array."""
        originals = tried[failed]
        changes = family.grid(tried.images.shape[1:]).iloc[steps].reset_index(drop=True)
        table = pd.DataFrame({"source": originals.rows, "label": originals.labels, "prediction": predictions})
        images = TransformedInputs(originals, family, changes, fill, seeds=np.flatnonzero(failed))
        return cls(
            family=family, tried=tried, failed=failed, table=table.join(changes), images=images, steps=steps
        )

    @property
    def origin(self) -> Split:
        """The inputs that failed, before their transformation."""
        return self.tried[self.failed]

    def curves(self) -> pd.DataFrame:
        """The share of inputs that fail at or under each strength, for `ALL_CLASSES` and for each class."""
        grid = self.family.grid(self.tried.images.shape[1:])
        strengths = np.unique(np.append(grid.strength.abs(), 0))
        tables = []
        for label in (ALL_CLASSES, *np.unique(self.tried.labels)):
            labels = self.tried.labels if label == ALL_CLASSES else [label]
            n_tried = int(np.isin(self.tried.labels, labels).sum())
            failing_strengths = np.sort(self.table.strength[self.table.label.isin(labels)].abs())
            rates = failing_strengths.searchsorted(strengths, side="right") / max(1, n_tried)
            tables.append(
                pd.DataFrame({"class": label, "strength": strengths, "n": n_tried, "failure_rate": rates})
            )
        return pd.concat(tables, ignore_index=True)


def find_failures(
    net: Traceable,
    images: ArrayLike,
    labels: ArrayLike,
    family: Family,
    *,
    approximate: bool = False,
    fill: Fill = 0.0,
) -> pd.DataFrame:
    """For each correctly classified input, find the mildest transformation of `family` that turns it wrong.

    Args:
        net: a `Classifier`, or anything with a `trace(images)` method.
        images: images (n, height, width, channels) as loaded, a list of texts, or rows (n, features).
        labels: (images,), the network's output indices.
        family: such as `Rotation()`, `Typos()` or a `Perturbation`.
        approximate: let a coarse pass decide where a fine one looks. Each row is still a real failure, but some
            images may be missed, or get a stronger transformation than their mildest.
        fill: what a geometric family brings in from beyond the border: a value, or "reflect".

    Returns:
        A row for each image that can be made to fail, with the columns source (its position in `images`), label,
        prediction, rotate, shift_x, shift_y, scale_x and scale_y. A family that is not geometric adds strength.
        `attrs["approximate"]` says whether the search was.

    Example:
        >>> failures = find_failures(net, test_images, test_labels, Rotation(limit=15))
        >>> share_that_fails = len(failures) / len(test_images)
    """
    require_fill(fill)
    require_traceable(net)
    if not isinstance(family, Family):
        raise ValueError(f"family must be a transformation, such as Rotation(), not {family!r}.")
    kind = kind_for(net, images)
    net = kind.adapted(net)
    inputs = kind.load(images, net)
    indices = output_indices(labels, len(inputs), _count_classes(net, inputs))
    tried = Split(images=inputs, labels=indices, rows=np.arange(len(inputs)))
    table = search(net, tried, family, approximate=approximate, fill=fill, keep_images=False).table
    if not isinstance(family, StrengthFamily):
        table = table.drop(columns="strength")
    table.attrs["approximate"] = bool(approximate)
    return table


def search(net: Traceable, tried: Split, family: Family, **options: Any) -> Failures:
    """Each input's mildest failure, whether or not a detector would flag it. `options` are as for `search_past`."""
    return search_past({"any": None}, net, tried, family, **options)["any"]


def search_past(
    flaggers: Mapping[str, Flagger | None],
    net: Traceable,
    tried: Split,
    family: Family,
    *,
    fill: Fill,
    approximate: bool = False,
    keep_images: bool = True,
    logits: np.ndarray | None = None,
    description: str | None = None,
) -> dict[str, Failures]:
    """For each detector, find each input's mildest failure that the detector does not flag.

    All detectors share the forward passes. An input that is misclassified already has no failure.

    Args:
        flaggers: the detectors by name. None stands for one that flags nothing.
        net: the network.
        tried: the inputs and their labels.
        family: the transformations to try.
        fill: for a geometric family.
        approximate: search coarse-to-fine, if the family's grid is dense enough for that.
        keep_images: hold the failing inputs in memory, if they fit. Otherwise they are computed whenever read.
        logits: (inputs, classes), those of `tried`, if known. They spare a forward pass.
        description: a title for a progress bar. Without one, none is shown.
    """
    keep_images = keep_images and math.prod(tried.images.shape) <= MOST_VALUES_HELD
    family = family.fitted_to(tried.images)
    grid = family.grid(tried.images.shape[1:])
    steps = np.empty((len(flaggers), len(tried)), np.int64)
    predictions = np.empty_like(steps)
    failing_inputs = np.empty(
        (len(flaggers), *tried.images.shape) if keep_images else 0, working_dtype(tried.images)
    )

    with progress(description, len(tried)) as bar:
        for chunk in batches((len(tried), values_in(tried.images)), VALUES_IN_A_CHUNK):
            batch = Batch(
                images=np.asarray(tried.images[chunk]),
                rows=np.r_[chunk],
                labels=tried.labels[chunk],
                fill=fill,
            )
            walk = GridSearch(
                net=net,
                batch=batch,
                logits=net.trace(batch.images).logits if logits is None else logits[chunk],
                family=family,
                grid=grid,
                flaggers=list(flaggers.values()),
                failing_inputs=failing_inputs[:, chunk] if keep_images else None,
            )
            if approximate and family.is_dense:
                walk.coarse_to_fine()
            else:
                walk.exhaustive()
            steps[:, chunk] = walk.steps
            predictions[:, chunk] = walk.predictions
            bar.update(len(batch.rows))

    found = {}
    for number, name in enumerate(flaggers):
        failed = steps[number] < len(grid)
        found[name] = Failures.of(
            family, tried, failed, steps[number, failed], predictions[number, failed], fill
        )
        if keep_images:
            found[name] = replace(found[name], images=failing_inputs[number, failed])
    return found


def _count_classes(net: Traceable, inputs: Array) -> int:
    """By tracing two inputs, which also checks a user's own `trace` method. 0 if there are no inputs."""
    sample = inputs[:2]
    if not len(sample):
        return 0
    trace = net.trace(sample)
    if not isinstance(trace, Trace) or len(trace) != len(sample):
        raise ValueError(f"net.trace must return a Trace with a row per input, not {trace!r}.")
    return trace.logits.shape[1]
