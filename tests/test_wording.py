import numpy as np
import pandas as pd
import pytest

from neuroprofile.display import as_text, listed, percent, span


def test_cells_as_text():
    table = pd.DataFrame(
        {"name": ["a", None], "n": [60000, 0], "share": [0.12345, np.nan], "ok": [True, False]}
    )
    assert as_text(table).to_numpy().tolist() == [["a", "60,000", "0.123", "yes"], ["-", "0", "-", "no"]]
    assert as_text(table, ".1%").iloc[0].tolist() == ["a", "60,000", "12.3%", "yes"]
    assert as_text(table, {"n": "d"}).iloc[0].tolist() == ["a", "60000", "0.123", "yes"]


@pytest.mark.parametrize(
    ("items", "text"),
    [("", "none"), ("a", "a"), ("ab", "a and b"), ("abc", "a, b and c"), ("abcd", "a, b and 2 more")],
)
def test_a_list_in_a_sentence(items, text):
    assert listed(items, most=3) == text


def test_unknown_numbers_are_put_into_words():
    assert [percent(0.256), percent(np.nan)] == ["26%", "an unknown share"]
    assert [span(values, ".1f") for values in ([2, np.nan, 1], [1.01, 1.02], [np.nan])] == [
        "1.0 to 2.0",
        "1.0",
        "not measurable",
    ]
