"""What all kinds of input share. Nothing here knows about pixels.

- `dataset`: a labelled set (`Split`), and the description of a data set that is stored with the results (`Dataset`).
- `labels`: turning labels into class indices. `label_columns` finds the labels among a table's columns.
- `class_names`: files of class names.
- `tables`: a DataFrame, or a CSV, JSON or Parquet file, as a table of text. `delimited` detects a CSV file's layout.
- `streams`: a file's bytes or text, gzipped or not.
"""

from neuroprofile.data.errors import ShapeNeeded

__all__ = ["ShapeNeeded"]
