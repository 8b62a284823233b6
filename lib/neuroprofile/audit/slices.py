"""What the test images are sliced by: the columns of their listing, and what can be seen in each picture."""

import numpy as np
import pandas as pd
import scipy

from neuroprofile.arrays import batches
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.data.labels import column_named
from neuroprofile.images.image_set import ImageSet

MOST_SLICES = 100
BLANK = "(blank)"


def slice_columns(data: ImageSet, by: list[str] | None) -> pd.DataFrame:
    """The columns `by`, with a row for each image of the set."""
    columns = pd.DataFrame({name: column_of(data, name, "--by").replace("", BLANK) for name in by or ()})
    for name, count in columns.nunique().items():
        if count > MOST_SLICES:
            found = f"The column {name} has {count:,} values, and --by takes at most {MOST_SLICES}."
            raise ValueError(f"{found} Put them in ranges, or if they name patients or scenes, use --group.")
    return columns


def traits(test: Split, sizes: np.ndarray | None, dataset: Dataset) -> pd.DataFrame:
    """A row for each image. The first three are shares of the pixel range; `sizes` is as in an ImageSet."""
    parts = []
    for part in batches(test.images.shape):
        grey = (test.images[part].mean(axis=3, dtype=np.float32) - dataset.values.low) / dataset.values.span
        edges = abs(scipy.ndimage.laplace(grey, axes=(1, 2))).mean(axis=(1, 2))
        parts.append(np.column_stack([grey.mean(axis=(1, 2)), grey.std(axis=(1, 2)), edges]))
    table = pd.DataFrame(np.vstack(parts).astype(float), columns=["brightness", "contrast", "sharpness"])
    if sizes is None:
        return table
    height, width = sizes[test.rows].T.astype(float)
    return table.assign(size=np.sqrt(height * width), shape=width / height)


def column_of(data: ImageSet, name: str, flag: str) -> pd.Series:
    """A column of the set, as text. `flag` is the option that asked for it."""
    if data.columns is None:
        raise ValueError(f"{flag} needs a test set with columns: a listing of its files, or a data set.")
    return data.columns[column_named(name, data.columns, "the set")]
