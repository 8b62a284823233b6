"""What one measurement of an audit returns, and how that is written into the audit's folder."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array
from neuroprofile.audit.figures import Figures
from neuroprofile.changes.kinds import InputKind
from neuroprofile.storage.folder import Outputs

GALLERY_SIZE = 6  # cases, which fill one or two rows of the page
CLASS_COLUMNS = (
    "class",
    "taken_for",
    "mostly",
    "label",
    "prediction",
    "likelier",
)  # the columns that hold class indices


class Gallery(NamedTuple):
    """A few cases for the page to show.

    Attributes:
        cases: a row for each. Its index has their positions in the two arrays.
        before: the inputs before their transformation.
        after: the inputs after it, which are the same for a clean input.
    """

    cases: pd.DataFrame
    before: Array
    after: Array


@dataclass
class Findings:
    """The result of one measurement.

    Attributes:
        figures: its numbers, for audit.json and the gates.
        tables: each becomes tables/NAME.csv.
        galleries: each becomes a table, and previews in the folder of pictures, as figures/NAME.npy.
        stored: what scoring reads later, by name: fitted detectors and their tables. None stores nothing.
        facts: further entries of audit.json that are no figures. A dict is added to the section of its name.
        notes: sentences for the top of the page.
        warnings: reasons to distrust the whole audit.
    """

    figures: Figures = field(default_factory=Figures)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    galleries: dict[str, Gallery] = field(default_factory=dict)
    stored: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def write(self, outputs: Outputs, kind: InputKind, class_names: list[str]) -> None:
        """Write the tables, the galleries and what is stored. The rest is collected in audit.json."""
        for name, table in self.tables.items():
            outputs.write(name, _with_class_names(table, class_names).rename(columns=kind.column_names))
        for name, (cases, before, after) in self.galleries.items():
            if len(cases):
                rows = cases.index.to_numpy()
                previews = [[kind.preview(item) for item in inputs[rows]] for inputs in (before, after)]
                outputs.write_array(f"figures/{name}", np.array(previews))
                outputs.write(name, _with_class_names(cases, class_names).rename(columns=kind.column_names))
        for name, result in self.stored.items():
            outputs.write(name, result)


def _with_class_names(table: pd.DataFrame, class_names: list[str]) -> pd.DataFrame:
    """With a column such as "label_name" after each column of class indices."""
    table = table.copy()
    names = dict(enumerate(class_names))
    for column in table.columns.intersection(CLASS_COLUMNS):
        if f"{column}_name" not in table:
            table.insert(table.columns.get_loc(column) + 1, f"{column}_name", table[column].map(names))
    return table
