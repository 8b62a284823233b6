import csv

import numpy as np
import pandas as pd
import pytest

from neuroprofile.storage.tables import csv_text, read_table, write_table


def test_formulas_become_text_and_negative_numbers_stay_numbers():
    table = pd.DataFrame({"class_name": ["=1+1", "+1", "-1", "@x", "a=b"], "delta": -0.5})
    rows = list(csv.reader(csv_text(table, header=False).splitlines()))
    assert rows == [[name, "-0.5"] for name in ("'=1+1", "'+1", "'-1", "'@x", "a=b")]


@pytest.mark.parametrize(
    "names",
    [["=1+1", "'=1+1", "''@x", "'tis"], ["NA", "None", "nan"], ["007", "1e3"], ["<b>x", 'a,"b"', "née\nx"]],
)
def test_any_class_name_comes_back(tmp_path, names):
    write_table(tmp_path / "table.csv", pd.DataFrame({"class_name": names, "n": 1}))
    assert read_table(tmp_path / "table.csv").class_name.tolist() == names


def test_numbers_come_back_to_the_last_digit(tmp_path):
    distances = np.append(np.random.default_rng(0).random(200) * 1000, [np.nan, 1e-300])
    write_table(tmp_path / "table.csv", pd.DataFrame({"set": "test", "distance": distances}))
    assert np.array_equal(read_table(tmp_path / "table.csv").distance, distances, equal_nan=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_float_comes_back_equal(tmp_path, dtype):
    generator = np.random.default_rng(0)
    values = (generator.normal(size=2000) * 10.0 ** generator.integers(-30, 30, 2000)).astype(dtype)
    write_table(tmp_path / "a.csv", pd.DataFrame({"x": values}))
    assert read_table(tmp_path / "a.csv").x.tolist() == values.tolist()


def test_an_empty_file_is_named(tmp_path):
    (tmp_path / "a.csv").touch()
    with pytest.raises(ValueError, match=r"a\.csv is empty"):
        read_table(tmp_path / "a.csv")
