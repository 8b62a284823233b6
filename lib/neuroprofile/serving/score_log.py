"""Reading logged scores for a watch, in the layouts that pandas, JSON and CSV give them."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

LOGGED = ("risk", "unfamiliarity", "prediction")
_NEEDED = f"A watch needs the columns {', '.join(LOGGED)}."


def read_score_log(scores: Any, n_classes: int) -> pd.DataFrame:
    """A table with a row for each logged prediction, in the log's order, and numbers in the columns `LOGGED`.

    Args:
        scores: a DataFrame, a dict of columns, one record, an iterable of records, or the parsed JSON of a
            DataFrame in any pandas orient that names the columns. Numbers may be text, and a missing risk may be
            None or empty text.
        n_classes: how many classes the audited model has.
    """
    table = _as_table(scores)
    for name in LOGGED:
        if name not in table.columns:
            raise ValueError(f"{_NEEDED} These scores lack {name}.")
        if not pd.api.types.is_numeric_dtype(table[name]):
            numbers = [_as_number(value, name, row) for row, value in enumerate(table[name])]
            table = table.assign(**{name: np.array(numbers, float)})

    risks = table.risk.to_numpy(float)
    is_probability = (risks >= 0) & (risks <= 1)
    _require_rows(table.risk, is_probability | np.isnan(risks), "a number from 0 to 1")
    _require_rows(table.unfamiliarity, np.isfinite(table.unfamiliarity.to_numpy(float)), "a finite number")
    is_class = np.isin(table.prediction.to_numpy(float), range(n_classes))
    _require_rows(table.prediction, is_class, f"the index of a class, from 0 to {n_classes - 1}")
    if not pd.api.types.is_integer_dtype(table.prediction):
        table = table.astype({"prediction": int})
    return table


def _as_table(scores: Any) -> pd.DataFrame:
    """Any layout that `read_score_log` takes, as a table whose values are not yet checked."""
    if isinstance(scores, pd.DataFrame):
        return scores
    if isinstance(scores, Mapping | pd.Series):
        return _from_mapping(dict(scores))
    if isinstance(scores, Iterable) and not isinstance(scores, str | bytes):
        return _from_records(list(scores))
    if isinstance(scores, str | bytes | os.PathLike):
        raise ValueError(
            "These scores are text or a file name, and a watch takes a table. "
            "Make a DataFrame of them with pandas.read_csv or pandas.read_json."
        )
    raise ValueError(f"{_NEEDED} Give a DataFrame, not {type(scores).__name__}.")


def _from_mapping(scores: dict[Any, Any]) -> pd.DataFrame:
    """The orients in the comments are those of `DataFrame.to_json`."""
    if isinstance(scores.get("risk"), Mapping):  # "columns": {column: {row label: value}}
        columns = {name: values for name, values in scores.items() if isinstance(values, Mapping)}
        labels = dict.fromkeys(label for values in columns.values() for label in values)
        return _in_row_order(pd.DataFrame(columns, index=list(labels)))
    if "risk" in scores:
        is_one_record = np.ndim(scores["risk"]) == 0
        return _from_records([scores]) if is_one_record else _from_columns(scores)
    if "columns" in scores and "data" in scores:  # "split"
        return pd.DataFrame(scores["data"], columns=scores["columns"], index=scores.get("index"))
    if "schema" in scores and "data" in scores:  # "table"
        return _from_records(scores["data"])
    if all(isinstance(row, Mapping) for row in scores.values()):  # "index": {row label: {column: value}}
        return _in_row_order(_from_records(list(scores.values())).set_axis(list(scores)))
    raise ValueError(f"{_NEEDED} These scores lack risk. Make a DataFrame with those columns.")


def _from_columns(scores: dict[Any, Any]) -> pd.DataFrame:
    """Besides the logged columns, keeps those entries that have one value for each row."""
    n_rows = np.size(scores["risk"])
    columns = {}
    for name, values in scores.items():
        if name in LOGGED and np.size(values) != n_rows:
            raise ValueError(
                f"These scores have {n_rows:,} values of risk, but {np.size(values):,} of {name}."
            )
        if name in LOGGED or (np.ndim(values) < 2 and np.size(values) == n_rows):
            columns[name] = np.ravel(values)
    return pd.DataFrame(columns)


def _from_records(records: list[Any]) -> pd.DataFrame:
    """A row for each record, which must name its columns."""
    for row, record in enumerate(records):
        if isinstance(record, str | bytes):
            raise ValueError(
                f"Row {row} of these scores is text. Parse each line with json.loads, or make a DataFrame "
                "with pandas.read_csv or pandas.read_json."
            )
        if not isinstance(record, Mapping | pd.Series):
            raise ValueError(f"{_NEEDED} Row {row} of these scores has no column names. Make a DataFrame.")
    if not records:
        return pd.DataFrame(columns=LOGGED)
    return pd.DataFrame([dict(record) for record in records])


def _in_row_order(table: pd.DataFrame) -> pd.DataFrame:
    """Restore row numbers that JSON turned into text, and their order if the keys were sorted as text.

    Many JSON writers sort keys, which puts row "10" before row "2". Any other order is the log's own.
    """
    labels = table.index
    if not all(isinstance(label, str) and label.isdecimal() for label in labels):
        return table
    numbered = table.set_axis([int(label) for label in labels])
    return numbered.sort_index() if labels.is_monotonic_increasing else numbered


def _as_number(value: Any, name: str, row: int) -> float:
    """The value in this column and row as a number, or NaN if it is missing."""
    is_empty_text = isinstance(value, str) and value.strip() in ("", "null", "None", "NA")
    if is_empty_text or value is None or value is pd.NA:
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError):
        wanted = "the index of a class" if name == "prediction" else "one number"
        raise ValueError(
            f"Row {row} of these scores has {value!r} as its {name}, which must be {wanted}."
        ) from None


def _require_rows(column: pd.Series, is_valid: np.ndarray, wanted: str) -> None:
    if not is_valid.all():
        row = int(is_valid.argmin())
        value = column.iloc[row]
        found = f"has no {column.name}" if pd.isna(value) else f"has {value} as its {column.name}"
        raise ValueError(
            f"Row {row} of these scores {found}, which must be {wanted}. Log this audit's scores."
        )
