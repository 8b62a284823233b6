import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from neuroprofile.serving import score_log
from neuroprofile.serving.score_log import LOGGED

ROWS = np.arange(23)  # over ten, so that row numbers sort differently as text
LOG = pd.DataFrame(
    {
        "risk": np.where(ROWS % 7 == 0, np.nan, ROWS / 32),
        "unfamiliarity": ROWS / 4 - 2,
        "prediction": ROWS % 3,
        "source": [f"{row}.png" for row in ROWS],
    }
)
RECORD = {"risk": 0.25, "unfamiliarity": 1.5, "prediction": 2}


def read_score_log(scores, n_classes):
    return score_log.read_score_log(scores, n_classes).table


def through_json(table, orient, sort_keys=False):
    return json.loads(json.dumps(json.loads(table.to_json(orient=orient)), sort_keys=sort_keys))


def assert_same_rows(found, expected):
    pd.testing.assert_frame_equal(
        found[list(LOG)].reset_index(drop=True), expected.reset_index(drop=True), check_dtype=False
    )
    assert found.risk.dtype == float and found.prediction.dtype == int


@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_every_orient_with_column_names_is_read_in_order(orient, sort_keys):
    assert_same_rows(read_score_log(through_json(LOG, orient, sort_keys), 3), LOG)
    assert read_score_log(through_json(LOG[:0], orient), 3).empty


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_a_log_in_an_order_of_its_own_keeps_that_order_and_its_row_numbers(orient):
    shuffled = LOG.sample(frac=1, random_state=0)
    found = read_score_log(through_json(shuffled, orient), 3)
    assert_same_rows(found, shuffled)
    assert found.index.tolist() == shuffled.index.tolist()


FORMS = {
    "JSON Lines": lambda: map(json.loads, LOG.to_json(orient="records", lines=True).splitlines()),
    "CSV records": lambda: csv.DictReader(io.StringIO(LOG.to_csv(index=False))),
    "CSV as text": lambda: pd.read_csv(io.StringIO(LOG.to_csv()), dtype=str),
    "lists with nulls": lambda: LOG.astype(object).where(LOG.notna(), None).to_dict("list"),
    "lists of text": lambda: {name: [str(value) for value in LOG[name]] for name in LOG},
    "nulls left out": lambda: [row.dropna().to_dict() for _, row in LOG.iterrows()],
    "other entries": lambda: LOG.to_dict("list") | {"model": "second", "logits": np.ones((len(LOG), 3))},
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_same_rows(form):
    assert_same_rows(read_score_log(FORMS[form](), 3), LOG)


@pytest.mark.parametrize(
    "record", [RECORD, pd.Series(RECORD), RECORD | {"risk": "0.25", "logits": [1, 2, 3]}]
)
def test_one_record_is_one_row(record):
    assert read_score_log(record, 3)[list(LOGGED)].to_dict("records") == [RECORD]


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        (through_json(LOG, "values"), "no column names"),
        (LOG.to_json(), "text or a file name"),
        (Path("log.csv"), "text or a file name"),
        (LOG.to_csv().splitlines(), "Row 0 of these scores is text"),
        (None, "not NoneType"),
        (through_json(LOG.drop(columns="risk"), "columns"), "lack risk"),
        (through_json(LOG.drop(columns="prediction"), "records"), "lack prediction"),
        ([RECORD, RECORD | {"prediction": "cat"}], "Row 1 .* 'cat' as its prediction"),
        ([RECORD, RECORD | {"prediction": 3}], "Row 1 .* from 0 to 2"),
        ([RECORD, RECORD | {"unfamiliarity": None}], "Row 1 .* has no unfamiliarity"),
        ([RECORD | {"risk": [0.1, 0.2]}], "one number"),
        (RECORD | {"risk": [0.1, 0.2]}, "2 values of risk, but 1 of unfamiliarity"),
    ],
)
def test_a_refusal_names_the_true_cause(scores, cause):
    with pytest.raises(ValueError, match=cause):
        read_score_log(scores, 3)
