import re

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from neuroprofile.rows import delimited
from neuroprofile.rows.reading import flat_sample, labels_of, read_rows

ROWS = np.array([[0.5, -2, 1250], [1.25, 3, 7], [2e-5, 4, 9], [8, 0.125, 1]], np.float32)
LABELS = [1, 0, 1, 0]
HEADINGS = ["mass", "tilt", "age"]
TABLE = pd.DataFrame(ROWS, columns=HEADINGS).assign(label=LABELS)
WRITERS = {
    "a.csv": lambda path: TABLE.to_csv(path, index=False),
    "indexed.csv.gz": lambda path: TABLE.to_csv(path),
    "german.csv": lambda path: TABLE.to_csv(path, index=False, sep=";", decimal=","),
    "quoted.csv": lambda path: TABLE.to_csv(path, index=False, decimal=","),
    "a.tsv": lambda path: TABLE.to_csv(path, index=False, sep="\t"),
    "a.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "a.parquet": lambda path: TABLE.set_axis(pd.Index([9, 4, 5, 1], name="patient")).to_parquet(path),
}


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "rows.csv"
        path.write_text(content, encoding="utf-8")
        return path

    return write


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(delimited, "_BLOCK_CELLS", 12)
    WRITERS[name](tmp_path / name)
    data, headings = read_rows(tmp_path / name, label_column=None)
    np.testing.assert_array_equal(data.images, ROWS, strict=True)
    assert (data.labels.tolist(), headings) == (LABELS, HEADINGS)
    np.testing.assert_array_equal(flat_sample(tmp_path / name)[:, -4:], TABLE.to_numpy(np.float32))


@pytest.mark.parametrize("container", [np.array, np.ndarray.tolist, pd.DataFrame, sparse.csr_array])
def test_arrays_have_no_headings(container):
    data, headings = read_rows((container(ROWS), LABELS), feature_columns=HEADINGS)
    np.testing.assert_array_equal(data.images, ROWS, strict=True)
    assert (data.labels.tolist(), headings) == (LABELS, None)
    np.testing.assert_array_equal(flat_sample((container(ROWS), LABELS)), ROWS)
    with pytest.raises(ValueError, match="the model takes 2"):
        read_rows(container(ROWS), feature_columns=HEADINGS[:2])


@pytest.mark.parametrize("order", "CF")
def test_array_files(tmp_path, order):
    rows = np.asarray(np.arange(900).reshape(300, 3), order=order)
    labels = np.arange(300) % 2
    np.savez_compressed(tmp_path / "a.npz", X=rows, y=labels)
    np.save(tmp_path / "x_test.npy", rows)
    np.save(tmp_path / "y_test.npy", labels)
    for name in ("a.npz", "x_test.npy"):
        data, _ = read_rows(tmp_path / name)
        assert (data.images.tolist(), data.labels.tolist()) == (rows.tolist(), labels.tolist())
        assert flat_sample(tmp_path / name).tolist() == rows[:200].tolist()


def test_two_inputs_are_no_pair_and_more_axes_are_kept():
    assert read_rows([[1, 2], [3, 4]])[0].images.tolist() == [[1, 2], [3, 4]]
    assert read_rows([np.ones((2, 3)), np.ones((2, 3))])[0].images.shape == (2, 2, 3)


def test_features_are_taken_by_name():
    table = TABLE.assign(note="x").set_axis([5, 6, 8, 7])
    data, headings = read_rows(table, feature_columns=["age", "mass"])
    assert (data.images.tolist(), headings) == (ROWS[:, [2, 0]].tolist(), ["age", "mass"])
    assert (list(data.columns), data.index.tolist()) == (["tilt", "label", "note"], [5, 6, 8, 7])
    assert data.labels is None
    with pytest.raises(ValueError, match="no column 'height'"):
        read_rows(table, feature_columns=["height"])


@pytest.mark.parametrize(("n_features", "expected"), [(None, HEADINGS), (3, HEADINGS), (2, HEADINGS[:2])])
def test_columns_for_slices_are_features_only_if_they_can_be(n_features, expected):
    data, headings = read_rows(TABLE.assign(site="a"), other_columns=["site", "age"], n_features=n_features)
    assert headings == expected
    assert data.columns["age"].tolist() == ["1250", "7", "9", "1"]


@pytest.mark.parametrize(
    ("content", "options", "rows", "labels"),
    [
        ("1,3,2,4\n2,2,1,1\n", {"n_features": 4}, [[1, 3, 2, 4], [2, 2, 1, 1]], None),
        ("0,1,2\n.5,1,2\n", {}, [[0.5, 1, 2]], None),
        (".5,1\n1.5,1\n", {"n_features": 1}, [[0.5], [1.5]], [1, 1]),
        ("1,5,0\n2,5,0\n", {"label_column": "column 3"}, [[1, 5], [2, 5]], [0, 0]),
        ("400,410,class\n1,2,0\n", {}, [[1, 2]], [0]),
        ("a;b\n1.250;0.5\n", {}, [[1.25, 0.5]], None),
        ("x,y\n1,2\n", {}, [[1, 2]], None),
        ("a,b\n1,0\nFalse,True\n", {}, [[1, 0], [0, 1]], None),
        ("Id,a,label_no,label_yes\n7,2,0,1\n8,3,1,0\n", {}, [[2], [3]], [1, 0]),
        ("Readings\n\na;b\n1,250;2\n\n3;4\n;\n", {}, [[1.25, 2], [3, 4]], None),
        ("# a b\n1 2\n 3  4 \n", {}, [[1, 2], [3, 4]], None),
    ],
)
def test_layouts(file, content, options, rows, labels):
    data, _ = read_rows(file(content), **{"label_column": None} | options)
    assert data.images.tolist() == rows
    assert (None if data.labels is None else data.labels.tolist()) == labels


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,2\n3,\n", {}, "Row 1 .* no value in the column 'b'"),
        ("a,b\n1,2\n,\n3,4\n", {}, "Row 1 .* no value in the column 'a'"),
        ("NA,NA,1\n1,2,3\n", {}, "Row 0 .* 'NA' in the column 'column 1'"),
        ("a,b\n1,1e60\n", {}, "not a finite number"),
        ("a,site\n1,north\n", {}, "'north' in the column 'site'.*--feature-columns"),
        ("a,b\n1,2\n", {"n_features": 1}, "the model takes 1.*--feature-columns"),
        ("1,5,0\n1,6,0\n", {"label_column": None, "n_features": 2}, "label_column='column 3'"),
        ("0,1,2\n3,4,5\n", {}, "may be a header"),
        ("a,b,label\n1,2,0\n1,2,0\n1,2\n", {}, "line 4, has 2 values"),
        ("a,,b\n1,2,3\n", {}, "no heading"),
        ("a,a\n1,2\n", {}, "Two columns"),
        ('a,b\n"1,250",2\n', {}, "decimals or thousands"),
        ("a;b\n1.250;2\n", {}, "decimals or thousands"),
        ("a;b\n1.250;0,5\n", {}, "decimal mark is not clear"),
        ("a,b\n1,2\n3,4\n5,6\n9,12\n", {}, "sum of the others"),
        ("a,b\n", {}, "no rows"),
    ],
)
def test_what_is_in_doubt_is_refused(file, content, options, message):
    with pytest.raises(ValueError, match=message) as error:
        read_rows(file(content), **options)
    assert not re.search("image|picture|pixel", str(error.value))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.array([[1, 2], [3, np.nan]]), "Row 1 .* 'column 2'"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 3), "Row 1 .* 'column 1'"),
        (pd.DataFrame({"a": pd.array([1, None], "Int64")}), "Row 1 .* column 'a'"),
        (pd.DataFrame({"day": pd.to_datetime(["2020-01-01"])}), "column 'day'"),
        ([[1, 2], [3]], "same count of numbers"),
        ((np.ones(3), np.ones(3)), "For one feature"),
        ((ROWS, [0, 1]), "4 inputs"),
    ],
)
def test_bad_sources_in_memory(source, message):
    with pytest.raises(ValueError, match=message):
        read_rows(source)


def test_labels_of_a_partly_labelled_file(file):
    assert labels_of(file("a,label\n1,yes\n2,\n"), None).values.tolist() == ["yes", ""]
    assert labels_of(file("a,prediction,class_name\n1,0,yes\n"), None) is None
    assert labels_of(file("a,class\n1,2\n"), None, feature_columns=["a", "class"]) is None
    assert labels_of(file("1,2\n3,4\n"), None) is None


def test_only_flat_sources_have_a_sample(file, tmp_path):
    np.testing.assert_array_equal(flat_sample(file("a,b\n1,x\n")), [[1, np.nan]])
    np.savez(tmp_path / "deep.npz", x=np.ones((3, 4, 4)))
    others = [tmp_path / "deep.npz", tmp_path, "missing.csv", np.ones((3, 4, 4)), ["a", "b"], None, iter([])]
    assert [flat_sample(source) for source in others] == [None] * len(others)
