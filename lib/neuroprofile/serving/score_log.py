"""Reading logged scores and their labels for a watch, in the layouts that pandas, JSON and CSV give them."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.detectors.error_model.regression import MIN_RISK
from neuroprofile.detectors.held_out import RiskScores
from neuroprofile.serving.reviewed import UNLABELLED, label_indices

LOGGED = ("risk", "unfamiliarity", "prediction")
LABELLED = ("position", "prediction", "label")


class ScoreLog(NamedTuple):
    """A checked log.

    Attributes:
        table: a row for each logged prediction, in the log's order, with numbers in the columns `LOGGED`.
        scores: those columns, with a stand-in for each missing risk.
        has_risk: (rows,), false where the risk is missing.
    """

    table: pd.DataFrame
    scores: RiskScores
    has_risk: np.ndarray


def read_score_log(scores: Any, n_classes: int, missing_risk: float = 0.5) -> ScoreLog:
    """Check a log of scores.

    Args:
        scores: a DataFrame, a dict of columns, one record, an iterable of records, or the parsed JSON of a
            DataFrame in any pandas orient that names the columns. Numbers may be text, and a missing risk may be
            None or empty text.
        n_classes: how many classes the audited model has.
        missing_risk: what stands in for a missing risk.
    """
    table, numbers = _with_numbers(_as_table(scores, LOGGED), LOGGED)
    risks, unfamiliarity, predictions = (numbers[name].astype(float) for name in LOGGED)
    _require_rows(table, "risk", ~((risks < 0) | (risks > 1)), "a number from 0 to 1")
    _require_rows(table, "unfamiliarity", np.isfinite(unfamiliarity), "a finite number")
    is_class = _is_index(predictions) & (predictions < n_classes)
    _require_rows(table, "prediction", is_class, f"the index of a class, from 0 to {n_classes - 1}")
    if numbers["prediction"].dtype.kind not in "iu":
        table = table.astype({"prediction": int})
    has_risk = ~np.isnan(risks)
    risks = np.where(has_risk, risks, missing_risk).clip(MIN_RISK, 1 - MIN_RISK)
    return ScoreLog(table, RiskScores(risks, unfamiliarity, predictions.astype(int)), has_risk)


def read_labels(labelled: Any, class_names: list[str]) -> pd.DataFrame:
    """The columns `LABELLED` as integers, and unfamiliarity or NaN, for the rows that have a label.

    Of two rows for one position, the last stays. `labelled` may have any layout that `read_score_log` takes.
    """
    table, numbers = _with_numbers(_as_table(labelled, LABELLED), ("position", "prediction"))
    columns = {}
    for name, values in numbers.items():
        _require_rows(table, name, _is_index(values), "a whole number")
        columns[name] = values.astype(int)
    # A reviewer's table need not keep this column, and a spreadsheet may have rewritten its numbers.
    columns["unfamiliarity"] = np.full(len(table), np.nan)
    if "unfamiliarity" in table.columns:
        columns["unfamiliarity"] = pd.to_numeric(table["unfamiliarity"].to_numpy(), errors="coerce")
    labels = label_indices(
        table["label"].to_numpy(object),
        class_names,
        sources=columns["position"].tolist(),
        origin="these labels",
        describe=lambda position: f"the row with position {position}",
    )
    rows = pd.DataFrame(columns | {"label": labels})
    return rows[labels != UNLABELLED].drop_duplicates("position", keep="last")


def _is_index(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values == np.rint(values)) & np.isfinite(values)


def _with_numbers(table: pd.DataFrame, names: Iterable[str]) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """The table with these columns parsed if they are text, and the columns themselves."""
    numbers = {}
    for name in names:
        numbers[name] = table[name].to_numpy()
        if numbers[name].dtype.kind not in "biuf":
            parsed = [_as_number(value, name, row) for row, value in enumerate(numbers[name])]
            numbers[name] = np.array(parsed, float)
            table = table.assign(**{name: numbers[name]})
    return table, numbers


def _as_table(rows: Any, needed: tuple[str, ...]) -> pd.DataFrame:
    """Any layout that `read_score_log` takes, as a table with the `needed` columns, whose values are not checked."""
    table = _parsed(rows, needed)
    for name in needed:
        if name not in table.columns:
            raise ValueError(f"{_needs(needed)} These rows lack {name}.")
    return table


def _needs(needed: tuple[str, ...]) -> str:
    return f"A watch needs the columns {', '.join(needed)}."


def _parsed(scores: Any, needed: tuple[str, ...]) -> pd.DataFrame:
    if isinstance(scores, pd.DataFrame):
        return scores
    if isinstance(scores, Mapping | pd.Series):
        return _from_mapping(dict(scores), needed)
    if isinstance(scores, Iterable) and not isinstance(scores, str | bytes):
        return _from_records(list(scores), needed)
    if isinstance(scores, str | bytes | os.PathLike):
        raise ValueError(
            "These scores are text or a file name, and a watch takes a table. "
            "Make a DataFrame of them with pandas.read_csv or pandas.read_json."
        )
    raise ValueError(f"{_needs(needed)} Give a DataFrame, not {type(scores).__name__}.")


def _from_mapping(scores: dict[Any, Any], needed: tuple[str, ...]) -> pd.DataFrame:
    """The orients in the comments are those of `DataFrame.to_json`."""
    first = needed[0]
    if isinstance(scores.get(first), Mapping):  # "columns": {column: {row label: value}}
        columns = {name: values for name, values in scores.items() if isinstance(values, Mapping)}
        labels = dict.fromkeys(label for values in columns.values() for label in values)
        return _in_row_order(pd.DataFrame(columns, index=list(labels)))
    if first in scores:
        is_one_record = np.ndim(scores[first]) == 0
        return _from_records([scores], needed) if is_one_record else _from_columns(scores, needed)
    if "columns" in scores and "data" in scores:  # "split"
        return pd.DataFrame(scores["data"], columns=scores["columns"], index=scores.get("index"))
    if "schema" in scores and "data" in scores:  # "table"
        return _from_records(scores["data"], needed)
    if all(isinstance(row, Mapping) for row in scores.values()):  # "index": {row label: {column: value}}
        return _in_row_order(_from_records(list(scores.values()), needed).set_axis(list(scores)))
    raise ValueError(f"{_needs(needed)} These rows lack {first}. Make a DataFrame with those columns.")


def _from_columns(scores: dict[Any, Any], needed: tuple[str, ...]) -> pd.DataFrame:
    """Besides the needed columns, keeps those entries that have one value for each row."""
    n_rows = np.size(scores[needed[0]])
    columns = {}
    for name, values in scores.items():
        if name in needed and np.size(values) != n_rows:
            raise ValueError(
                f"These scores have {n_rows:,} values of {needed[0]}, but {np.size(values):,} of {name}."
            )
        if name in needed or (np.ndim(values) < 2 and np.size(values) == n_rows):
            columns[name] = np.ravel(values)
    return pd.DataFrame(columns)


def _from_records(records: list[Any], needed: tuple[str, ...]) -> pd.DataFrame:
    """A row for each record, which must name its columns."""
    for row, record in enumerate(records):
        if isinstance(record, str | bytes):
            raise ValueError(
                f"Row {row} of these scores is text. Parse each line with json.loads, or make a DataFrame "
                "with pandas.read_csv or pandas.read_json."
            )
        if not isinstance(record, Mapping | pd.Series):
            raise ValueError(
                f"{_needs(needed)} Row {row} of these scores has no column names. Make a DataFrame."
            )
    if not records:
        return pd.DataFrame(columns=needed)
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


def _require_rows(table: pd.DataFrame, name: str, is_valid: np.ndarray, wanted: str) -> None:
    if not is_valid.all():
        row = int(is_valid.argmin())
        value = table[name].iloc[row]
        found = f"has no {name}" if pd.isna(value) else f"has {value} as its {name}"
        raise ValueError(
            f"Row {row} of these scores {found}, which must be {wanted}. Check that the log holds the "
            "scores of this audit."
        )
