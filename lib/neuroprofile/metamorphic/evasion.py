"""The search for failures that a detector does not flag."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.metamorphic.families import Batch, Family
from neuroprofile.progress import progress
from neuroprofile.trace import Trace, Traceable


def unflagged_failures(
    net: Traceable,
    images: np.ndarray,
    labels: np.ndarray,
    family: Family,
    flaggers: Mapping[str, Callable[[Trace], np.ndarray]],
    *,
    fill: float,
    description: str | None = None,
) -> pd.DataFrame:
    """For each detector and image, the mildest change that fails without being flagged, if the grid has one.

    The images must be classified correctly. Columns: detector, source, label, prediction and the grid's.
    """
    grid = family.grid(images.shape[1:])
    changes = list(grid.itertuples(index=False))
    evaded = {name: np.zeros(len(images), bool) for name in flaggers}
    found = []
    with progress(description, len(grid), "changes") as bar:
        for part in batches((len(grid), *images.shape), 2**21):
            active = np.flatnonzero(~np.logical_and.reduce(list(evaded.values())))
            if len(active) == 0:
                break
            batch = Batch(images[active], active, labels[active], fill)
            trace = net.trace(np.concatenate([family.apply(batch, change) for change in changes[part]]))
            steps = np.repeat(np.arange(part.start, part.stop), len(active))
            rows, predictions = np.tile(active, part.stop - part.start), trace.predictions
            for name, flagged in flaggers.items():
                failures = np.flatnonzero((predictions != labels[rows]) & ~evaded[name][rows])
                missed = failures[~flagged(trace[failures])] if len(failures) else failures
                first = missed[np.unique(rows[missed], return_index=True)[1]]
                evaded[name][rows[first]] = True
                found += [(name, rows[i], labels[rows[i]], predictions[i], *changes[steps[i]]) for i in first]
            bar.update(part.stop - part.start)
    table = pd.DataFrame(found, columns=["detector", "source", "label", "prediction", *grid.columns])
    kinds = dict.fromkeys(["source", "label", "prediction"], np.int64) | dict.fromkeys(
        grid.columns, np.float64
    )
    return table.astype(kinds).sort_values(["detector", "source"], ignore_index=True)
