"""Groups of images, such as those of one patient, whose ids may be spelled in several ways."""

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd

from neuroprofile.audit.slices import column_of
from neuroprofile.data.input_set import InputSet
from neuroprofile.data.labels import bare
from neuroprofile.display import counted

FEWEST_GROUPS = 10
FIRST_ROUNDED_ID = 10**11  # from 12 digits on, spreadsheets write a rounded number such as 1.23457E+11

_WHOLE_NUMBER = re.compile(r"(?P<sign>-?)0*(?P<digits>[0-9]+)(\.0*|,00?)?")  # 17, 017, 17.0 or 17,0
_SCIENTIFIC = re.compile(r"-?[0-9]([.,][0-9]+)?e\+[0-9]{2}")  # R writes 100000 as 1e+05


def canonical_id(written: str) -> str:
    """One spelling for all ways to write an id: in any case, spacing, Unicode form or format of a whole number.

    Numbers never pass through a float, so long ids stay distinct. So do 1.1 and 1.10, which may be two visits.
    """
    text = unicodedata.normalize("NFKC", written).casefold()
    visible = "".join(character for character in text if unicodedata.category(character) != "Cf")
    text = " ".join(visible.split())
    if _SCIENTIFIC.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if abs(number) >= FIRST_ROUNDED_ID:
            raise ValueError(
                f"The group id {written} looks like a long number that was rounded, so groups cannot be told "
                "apart. Export the ids again, as text."
            )
        text = f"{number:f}"
    whole_number = _WHOLE_NUMBER.fullmatch(text)
    return whole_number["sign"] + whole_number["digits"] if whole_number else text


def group_ids(test: InputSet, column: str) -> np.ndarray:
    """(images,): the canonical id of each image's group. Every image must have one."""
    ids = _canonical_ids(test, column)
    is_blank = ids == ""
    if is_blank.any():
        raise ValueError(
            f"The column {column} is blank in row {is_blank.argmax()}. Give every input its group."
        )
    return ids.to_numpy(object)


def is_in_training(ids: np.ndarray, train: InputSet | None, column: str) -> np.ndarray:
    """For each of these canonical ids, whether the training set is known to have that group too."""
    if train is None or not has_column(train, column):
        return np.zeros(len(ids), bool)
    return pd.Series(ids).isin(set(_canonical_ids(train, column))).to_numpy()


def notes_on_groups(test: InputSet, train: InputSet | None, column: str) -> list[str]:
    """Sentences on the training images whose group is unknown, and on the spellings that count as one id."""
    notes = []
    spellings = [*column_of(test, column, "--group")]
    if train is not None and not has_column(train, column):
        notes.append(
            f"The training set has no column {column}, so the audit cannot check whether it shares a group with "
            "the test set. If it does, the results are too optimistic. Give --train a table with that column."
        )
    elif train is not None:
        spellings += [*column_of(train, column, "--group")]
        n_blank = (_canonical_ids(train, column) == "").sum()
        if n_blank:
            notes.append(
                f"The column {column} is blank for {counted(n_blank, 'training input')}, "
                "so a group that is shared with the test set may go unnoticed."
            )

    spellings_of_id: dict[str, list[str]] = {}
    for spelling in dict.fromkeys(spellings):
        spellings_of_id.setdefault(canonical_id(spelling), []).append(spelling)
    merged = [variants for variants in spellings_of_id.values() if len(variants) > 1]
    if merged:
        first, second = merged[0][:2]
        notes.append(
            f"In the column {column}, spellings such as {first!r} and {second!r} count as one group."
        )
    return notes


def _canonical_ids(data: InputSet, column: str) -> pd.Series:
    written = column_of(data, column, "--group")
    return written.map({spelling: canonical_id(spelling) for spelling in written.unique()})


def has_column(data: InputSet, column: str) -> bool:
    return data.columns is not None and bare(column) in map(bare, data.columns)
