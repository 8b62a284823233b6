"""What all kinds of input share. Nothing here knows about pixels.

- `dataset`: a labelled set (`Split`), and the description of a data set that is stored with the results (`Dataset`).
- `labels`: turning labels into class indices. `label_columns` finds the labels among a table's columns.
- `class_names`: files of class names.
- `tables`: a DataFrame, or a CSV, JSON or Parquet file, as a table of text. `delimited` detects a CSV file's layout.
- `records`: tables in memory, in JSON or in Parquet, with their cells untouched. `array_files`: .npy, .npz and IDX.
- `streams`: a file's bytes or text, gzipped or not.
"""

import pkgutil
from typing import Any

from neuroprofile.data.errors import ShapeNeeded

# The study's data sets are public under this package's name. They are found by name on first use, so that nothing
# here depends on the study.
BUILT_IN_SETS = "neuroprofile.study.builtin"
__all__ = ["ShapeNeeded", "load_digits", "load_fashion_mnist"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{BUILT_IN_SETS}:{name}")
