"""Which columns of a table are the model's features, and which has the labels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from neuroprofile.data.label_columns import prefixed_classes, without_predictions
from neuroprofile.data.labels import bare, column_named, label_among
from neuroprofile.data.records import is_identifier
from neuroprofile.data.tables import unnamed_columns
from neuroprofile.display import counted, listed
from neuroprofile.rows.numbers import NAME_THE_FEATURES, floats_of


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What the user and the model say about the columns. The fields are as in `read_rows`."""

    feature_columns: Sequence[str] | None = None
    other_columns: Collection[str] = ()
    n_features: int | None = None
    label_column: str | None = ""

    @property
    def width(self) -> int | None:
        """The number of features, if it is known."""
        return len(self.feature_columns) if self.feature_columns else self.n_features

    @property
    def names(self) -> list[str]:
        """All the headings that the user named."""
        return [*(self.feature_columns or ()), *self.other_columns, self.label_column or ""]

    def others_among(self, headings: list[str]) -> list[str]:
        names = set(map(bare, self.other_columns))
        return [heading for heading in headings if bare(heading) in names]


def are_positions(headings: list[str]) -> bool:
    """Whether headings only number the columns, as ours do for a file without a header, and as pandas does."""
    is_ours = all(heading.removeprefix("column ").isdigit() and not heading.isdigit() for heading in headings)
    return is_ours or headings == [str(number) for number in range(len(headings))]


def label_headings(sample: pd.DataFrame, wanted: Wanted, origin: object) -> list[str]:
    """The column of the labels, or one for each class, or none. A usual one counts even if no labels are wanted."""
    if wanted.label_column:
        return [column_named(wanted.label_column, list(sample), origin)]
    features = set(map(bare, wanted.feature_columns or ()))
    headings = [heading for heading in without_predictions(list(sample)) if bare(heading) not in features]
    if "x" in map(bare, sample):  # then y is a coordinate
        headings = [heading for heading in headings if bare(heading) != "y"]
    if usual := label_among(headings, None, origin):
        return [usual]
    one_hot = prefixed_classes(headings)
    if len(one_hot) > 1 and np.isin(floats_of(sample[one_hot]), (0, 1)).all():
        return one_hot
    has_no_header = list(sample) == unnamed_columns(sample.shape[1])
    is_wanted = wanted.label_column is None and wanted.width != sample.shape[1]
    names_a_column = not set(map(bare, wanted.names)).isdisjoint(map(bare, sample))
    is_in_the_way = wanted.width == sample.shape[1] - 1 and not names_a_column
    if has_no_header and (is_wanted or is_in_the_way):
        return [_label_by_values(sample, wanted, origin)]
    return []


def feature_headings(
    sample: pd.DataFrame, labels: list[str], index: list[str], wanted: Wanted, origin: object
) -> list[str]:
    """The columns that the model takes, in its order. `index` has the heading of a DataFrame's named index."""
    headings = [heading for heading in sample if heading not in labels]
    plain = [heading for heading in headings if heading not in index and not is_identifier(heading)]
    names = wanted.feature_columns
    if names and (set(names) <= set(headings) or not are_positions(plain)):
        features = [column_named(name, headings, origin) for name in names]
        if len(set(features)) < len(features):
            raise ValueError(f"The feature columns {listed(names, 20)} name a column twice. Name each once.")
        if wanted.n_features not in (None, len(features)):
            raise ValueError(
                f"{counted(len(features), 'feature column')} were named, but the model takes {wanted.n_features}. "
                "Name exactly those that it takes."
            )
        return features

    others = wanted.others_among(plain)
    features = [heading for heading in plain if heading not in others or _is_numeric(sample[[heading]])]
    without_others = [heading for heading in features if heading not in others]
    for choice in (features, without_others):
        if choice and wanted.width in (None, len(choice)):
            return choice
    with_words = [heading for heading in features if not _is_numeric(sample[[heading]])]
    cause = f" No numbers are in {listed(map(repr, with_words))}." if with_words else ""
    needed = f", but the model takes {wanted.width}" if wanted.width else ""
    raise ValueError(
        f"There are {counted(len(features), 'column')} of features in {origin}{needed}: "
        f"{listed(map(repr, features), 20)}.{cause} If one has the labels, name it with label_column= "
        f"(--label-column). Otherwise, {NAME_THE_FEATURES}."
    )


def _is_numeric(cells: pd.DataFrame) -> bool:
    return not np.isnan(floats_of(cells)).all()


def _label_by_values(sample: pd.DataFrame, wanted: Wanted, origin: object) -> str:
    """In a table without a header and with one column to spare, the only column that can be labels at all."""
    floats = floats_of(sample)
    are_words = np.isnan(floats).all(axis=0)
    are_whole = (floats == np.rint(floats)).all(axis=0)
    recurs = sample.astype(str).nunique().to_numpy() < len(sample)
    candidates = sample.columns[(are_words if are_words.any() else are_whole) & recurs]
    ends = (sample.columns[0], sample.columns[-1])
    if wanted.width == sample.shape[1] - 1 and len(candidates) == 1 and candidates[0] in ends:
        return candidates[0]
    raise ValueError(
        f"There is no header in {origin}, and it is not clear which of its {sample.shape[1]} columns has the labels. "
        f"Name it by its position, as in label_column={ends[1]!r} (on the command line: --label-column {ends[1]!r})."
    )
