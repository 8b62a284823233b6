import csv
import gzip
import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from neuroprofile.text.reading import holds_texts, labels_of, read_text_set, read_texts

TEXTS = [
    '[urgent] "quoted", with a comma; and | more',
    "two\nlines\r\n\r\nand a\ttab",
    "  spaces around  ",
    "",
    "NA",
    "null",
    "007",
    "text",
    "# 好吃 🍜 שלום\u2028end",
    '"',
]
LABELS = [0, 1] * 5
TABLE = pd.DataFrame({"site": list("ababababab"), "text": TEXTS, "label": LABELS})
WRITERS = {
    "a.csv": lambda path: TABLE.to_csv(path, index=False),
    "indexed.csv.gz": lambda path: TABLE.to_csv(path),
    "excel.csv": lambda path: TABLE.to_csv(path, index=False, sep=";", encoding="utf-8-sig"),
    "a.tsv": lambda path: TABLE.to_csv(path, index=False, sep="\t"),
    "all.tsv": lambda path: TABLE.to_csv(path, index=False, sep="\t", quoting=csv.QUOTE_ALL),
    "unicode.txt": lambda path: TABLE.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "a.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True, force_ascii=False),
    "a.parquet": lambda path: TABLE.to_parquet(path),
    "a.parquet.gz": lambda path: path.write_bytes(gzip.compress(TABLE.to_parquet())),
    **{
        f"{orient}.json": lambda path, orient=orient: TABLE.to_json(path, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
}


@pytest.fixture
def file(tmp_path):
    def write(content, name="texts.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


class Stream:
    """What the reader uses of Hugging Face's IterableDataset."""

    def __init__(self, labels):
        self.columns = {"sentence": ["fine", "dull"], "label": labels}
        self.features = {"sentence": None, "label": SimpleNamespace(names=["sad", "glad"])}

    def with_format(self, kind):
        return self

    def __iter__(self):
        return iter(pd.DataFrame(self.columns).to_dict("records"))


class Dataset(Stream):
    def __len__(self):
        return 2

    def __getitem__(self, rows):
        return self.columns


@pytest.mark.parametrize("name", WRITERS)
def test_texts_arrive_intact_from_every_format(tmp_path, name):
    WRITERS[name](tmp_path / name)
    data, heading = read_text_set(tmp_path / name, label_column=None)
    assert (data.images.tolist(), data.labels.tolist(), heading) == (TEXTS, LABELS, "text")
    assert data.columns["site"].tolist() == TABLE["site"].tolist()
    assert "text" not in data.columns
    assert holds_texts(tmp_path / name)


@pytest.mark.parametrize("container", [list, tuple, np.array, pd.Series])
def test_texts_in_memory(container):
    assert read_texts(container(TEXTS)).images.tolist() == TEXTS
    data = read_texts((container(TEXTS), ["no", "yes"] * 5), class_names=["yes", "no"])
    assert (data.images.dtype, data.labels.tolist()) == (object, [1, 0] * 5)
    assert holds_texts(container(TEXTS))


def test_a_data_frame_keeps_its_index_and_its_missing_texts():
    table = pd.DataFrame({"review": ["good", None, np.nan], "sentiment": ["b", "a", "b"]}, index=[7, 3, 5])
    data = read_texts(table, label_column=None)
    assert (data.images.tolist(), data.labels.tolist()) == (["good", "", ""], [1, 0, 1])
    assert data.index.tolist() == [7, 3, 5]
    assert read_texts(table).labels is None


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_a_data_set_brings_its_class_names(kind):
    data = read_texts(kind([1, 0]), label_column=None)
    assert (data.images.tolist(), data.labels.tolist()) == (["fine", "dull"], [1, 0])
    assert data.class_names == ["sad", "glad"]
    assert read_texts(kind([1, 0]), label_column=None, class_names=["GLAD", "SAD"]).labels.tolist() == [0, 1]
    assert read_texts(kind([-1, -1]), label_column=None).labels is None
    with pytest.raises(ValueError, match=r"Pick one, as in dataset\['test'\]"):
        read_texts({"train": kind([0, 1]), "test": kind([0, 1])})


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", '[a], b\n\n"c\n 1 \n\n  \n', ["[a], b", "", '"c', " 1 "]),
        ("a.txt", "fine\t1\ndull\t0\n", ["fine", "dull"]),
        ("a.csv", 'text\na\n\n"b, c"\n""\n', ["a", "", "b, c", ""]),
        ("a.csv", "Survey\n\ntext,label\na,0\n\n,\nb,1\n,\n", ["a", "", "b"]),
        ("a.csv", 'label, text\n0, "a, b"\n1, c\n', ["a, b", "c"]),
        ("a.csv", "1,[a] b\n0,c\n", ["[a] b", "c"]),
        ("a.csv", "review,text_id\nfine,1\n", ["fine"]),
        ("a.csv", "id,remark,label\nk1,fine,a\nk2,dull,b\n", ["fine", "dull"]),
        ("a.csv", "title,text\nOne,fine\n", ["fine"]),
        ("a.tsv", 'sentence\tlabel\n"a\t0\nb"\t1\nc"\t0\n', ['"a', 'b"', 'c"']),
        ("a.tsv", 'sentence\tlabel\n"a" b\t0\n"c"\t1\n', ['"a" b', '"c"']),
        ("a.tsv", 'sentence\tlabel\n"a"\t0\nb\t1\n', ['"a"', "b"]),
        ("a.tsv", 'sentence\tlabel\n"""a"""\t0\nb\t1\n', ['"a"', "b"]),
        ("a.json", '["a", null, "b"]', ["a", "", "b"]),
        ("a.jsonl", '{"text": "a", "tags": []}', ["a"]),
        ("a.jsonl", '{"text": "a"}\n{"label": 1}\n', ["a", ""]),
    ],
)
def test_layouts(file, name, content, texts):
    assert read_texts(file(content, name)).images.tolist() == texts


def test_columns_without_a_header_are_named_by_position(file):
    path = file("why so,question\nit is,other\nhow so,question\n")
    data = read_texts(path, text_column="column 1", label_column="column 2")
    assert (data.images.tolist(), data.labels.tolist()) == (["why so", "it is", "how so"], [1, 0, 1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "sentence1,sentence2,label\na,b,0\n", "'sentence1' and 'sentence2'.*--text-column"),
        ("a.csv", "question,answer\na,b\n", "--text-column"),
        ("a.csv", "review,remark\n1,fine\n", "--text-column"),
        ("a.csv", "site,label\nnorth,0\nnorth,1\n", "--text-column"),
        ("a.csv", "remark\nfine\n", "whether its first row is a header"),
        ("a.txt", "text\nfine\n", "whether its first row is a header"),
        ("a.csv", "text,label\na, b,0\n", "line 2, has 3 cells"),
        ("a.csv", "text\na, b\nc, d\n", "line 2, has 2 cells"),
        ("a.csv", "text,label\na\nb,0\n", "line 2, has 1 cell"),
        ("a.csv", 'label,text\n0,a\n1,"b\n0,c\n', "line 3, has a stray quote"),
        ("a.csv", "text,label\na,0\ntext,label\nb,1\n", "repeats its header"),
        ("a.csv", "text,text\na,b\n", "Two columns"),
        ("a.csv", "text,label\n", "no texts"),
        ("a.csv", "text\nлжи\n".encode("cp1251"), "UTF-8"),
        ("a.tsv", 'text\tlabel\n"a\t0\nb"\t1\n', "whether the quotes"),
        ("a.tsv", 'text\n"a\nb"\n', "whether the quotes"),
        ("a.tsv", 'label\ttext\n0\t"a ""b"""\n1\t"c ""d', "whether the quotes"),
        ("a.jsonl", '{"text": 7}\n{"text": "a"}', "Row 0 .* type int"),
        ("a.json", '{"train": [["a", 0]], "test": [["b", 0], ["c", 1]]}', "train and test"),
        ("a.xlsx", b"PK\3\4", "Save the texts as CSV"),
    ],
)
def test_what_is_in_doubt_is_refused(file, name, content, message):
    with pytest.raises(ValueError, match=message) as error:
        read_texts(file(content, name))
    assert not re.search("image|picture|pixel", str(error.value))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("A sentence, and no file. " * 30, "in a list"),
        ([("a", "yes"), ("b", "no")], r"\(texts, labels\)"),
        ((["a", "b", "c"], [0, 1]), "3 inputs"),
        ((pd.Series(["a", "b"]), pd.Series([0, 1], index=[1, 0])), "different orders"),
        ([], "no texts"),
    ],
)
def test_bad_sources_in_memory(source, message):
    with pytest.raises(ValueError, match=message):
        read_texts(source)


@pytest.mark.parametrize("style", ["csv", "quoted tsv", "plain tsv"])
def test_random_texts_are_read_exactly_or_refused(file, style):
    rng = random.Random(0)
    pieces = ["a", "b c", " ", ",", ";", '"', "é"] + ([] if style == "plain tsv" else ["\n", "\t"])
    n_refused = 0
    for _ in range(60):
        texts = ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(8)]
        table = pd.DataFrame({"text": texts, "label": 0})[rng.sample(["text", "label"], 2)]
        if style == "plain tsv":
            content = "".join(f"{first}\t{second}\n" for first, second in [table.columns, *table.to_numpy()])
        else:
            content = table.to_csv(index=False, sep="," if style == "csv" else "\t")
        try:
            assert read_texts(file(content)).images.tolist() == texts
        except ValueError:
            n_refused += 1
    assert n_refused <= (0 if style == "csv" else 3)


def test_a_text_of_ten_megabytes_is_read(file):
    text = 'a "b", ' * 1_500_000
    limit = csv.field_size_limit()
    content = 'text,label\n"' + text.replace('"', '""') + '",0\n'
    assert read_texts(file(content)).images[0] == text
    assert csv.field_size_limit() == limit


def test_labels_of_a_partly_labelled_file(file):
    path = file("text,label\na,glad\nb,\nc,OOD\n")
    assert labels_of(path, None).values.tolist() == ["glad", "", "OOD"]
    assert labels_of(path, "") is None
    assert labels_of(file("title,remark,label\na,b,glad\n"), None).values.tolist() == ["glad"]
    scores = file("text,prediction,class_name\na,1,glad\n")
    assert labels_of(scores, None) is None
    assert read_texts(scores, label_column=None).labels is None


@pytest.mark.parametrize(("written", "labels"), [("Good", [1, 1]), ("good.", None)])
def test_a_label_spelt_in_another_way_is_matched_or_refused(file, written, labels):
    path = file(f"text,label\na,good\nb,{written}\n")
    options = {"label_column": None, "class_names": ["bad", "good"]}
    if labels:
        assert read_texts(path, **options).labels.tolist() == labels
    else:
        with pytest.raises(ValueError, match="not among the class names"):
            read_texts(path, **options)


def test_other_inputs_are_not_taken_for_texts(file):
    listing = file("file,label\na.png,0\n")
    numbers = file(json.dumps([{"x": 1}]), "a.json")
    others = [listing, numbers, [str(listing)], listing.parent, "missing.csv", np.ones((3, 2)), None, [], 3]
    assert not any(map(holds_texts, others))


def test_the_placeholder_names_of_transformers_keep_their_numbers():
    labels = [f"LABEL_{number}" for number in range(12)]
    assert read_texts((["a text"] * 12, labels)).labels.tolist() == list(range(12))
