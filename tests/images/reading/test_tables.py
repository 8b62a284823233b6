import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroprofile.data import streams
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.images.reading.loading import load_images

IMAGES = np.random.default_rng(0).integers(40, 256, (8, 6, 6, 1), dtype=np.uint8)
IMAGES[:, (0, 0, -1, -1), (0, 1, -2, -1)] = 0  # a black background, as in MNIST
ROWS = IMAGES.reshape(8, -1)
LABELS = [2, 0, 1, 1, 0, 2, 1, 0]
NAMES = [f"pixel{number}" for number in range(1, 37)]
quick = settings(derandomize=True, database=None, deadline=None, max_examples=30)


def table(names=NAMES, label="label", at=0, labels=LABELS, rows=ROWS):
    frame = pd.DataFrame(rows, columns=names)
    if label is not None:
        frame.insert(at, label, labels, allow_duplicates=True)
    return frame


def text(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **options})


def savetxt(**options):
    np.savetxt(stream := io.StringIO(), table().to_numpy(), **options)
    return stream.getvalue()


PLAIN = text(table())


@pytest.fixture
def load(tmp_path):
    def loaded(content, **options):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_images(tmp_path / "a.csv", **options)

    return loaded


LABELLED = {
    "plain": PLAIN,
    "1x1": text(table([f"{row}x{column}" for row in range(1, 7) for column in range(1, 7)])),
    "label last": text(table(at=36)),
    "label amid": text(table(label=" Label ", at=7)),
    **{name: text(table(label=name, at=36)) for name in ("CLASS", "target", "y")},
    "no header": text(table(), header=False),
    "no header, label last": text(table(at=36), header=False),
    "no header, index": text(table(at=36), header=False, index=True),
    "index": text(table(), index=True),
    "index saved twice": text(pd.read_csv(io.StringIO(text(table(), index=True))), index=True),
    "R row names": text(table(), index=True, index_label=False),
    "id": text(table(), index=True, index_label="ImageId"),
    "notes": text(table().assign(note="", source="a; b, c")),
    "numbered": text(table(range(36))),
    "all numbered": text(table(range(36), label=36, at=36), index=True),
    "numbered and joined": text(table(range(36), label=0)),
    "V1": text(table([f"V{number}" for number in range(2, 38)], label="V1")),
    "sorted as text": text(table().sort_index(axis=1)),
    "semicolons": text(table(), sep=";"),
    "sep line": "sep=;\n" + text(table(), sep=";"),
    "tabs": text(table(), sep="\t"),
    "spaces after commas": PLAIN.replace(",", ", "),
    "savetxt": savetxt(),
    "savetxt header": savetxt(delimiter=",", header=",".join(["label", *NAMES])),
    "floats": text(table().astype(float)),
    "floats with commas": text(table().astype(float), sep=";", decimal=","),
    "quoted": text(table(), quoting=csv.QUOTE_ALL),
    "title": "Scans, March 2024\n\n" + PLAIN,
    "padded title": "Scans" + "," * 36 + "\n" + PLAIN,
    "spaces, numbered, index": text(table(range(36), label=36, at=36), sep=" ", index=True),
    "title, decimal commas, no header": "Scans, March\n"
    + text(table().astype(float), sep=";", decimal=",", header=False),
    "totals": PLAIN + "Total," + ",".join(map(str, ROWS.sum(axis=0))),
    "blank rows": PLAIN.replace("\n", "\n\n" + "," * 36 + "\n"),
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "no final newline": PLAIN.rstrip(),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    **{name: PLAIN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "gzip": gzip.compress(PLAIN.encode()),
}
UNLABELLED = {
    "header": text(table(label=None)),
    "no header": text(table(label=None), header=False),
    "numbered": text(table(range(36), label=None)),
    "numbered with index": text(table(range(36), label=None), index=True),
    "id": text(table(label="id", labels=range(8))),
    "empty labels": text(table(labels="")),
}


@pytest.mark.parametrize("form", LABELLED)
def test_labelled_forms(load, form):
    data = load(LABELLED[form])
    np.testing.assert_array_equal(data.images, IMAGES, strict=True)
    assert (data.labels.tolist(), data.labels.dtype, data.class_names) == (LABELS, np.int64, None)


@pytest.mark.parametrize("form", UNLABELLED)
def test_unlabelled_forms(load, form):
    data = load(UNLABELLED[form])
    np.testing.assert_array_equal(data.images, IMAGES, strict=True)
    assert data.labels is None


def test_a_lone_column_that_counts_the_rows_is_no_label(load):
    data = load(text(table(label=None, rows=np.tile(ROWS, (4, 1))), header=False, index=True))
    assert data.labels is None
    np.testing.assert_array_equal(data.images[:8], IMAGES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("content", ["one, 1\r\ncafé \r\n", "°C\nµm\n", "„Fuß“\n"])
def test_a_short_text_keeps_its_letters(tmp_path, content, encoding):
    (tmp_path / "names.txt").write_bytes(content.encode(encoding))
    assert streams.read_text(tmp_path / "names.txt") == content


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16"])
@pytest.mark.parametrize("header", [False, True])
def test_text_labels_sort_and_keep_their_spelling(load, encoding, header):
    names = ["NA", "None", 'café, "noir"']
    data = load(text(table(labels=np.array(names)[LABELS], at=36), header=header).encode(encoding))
    assert (data.labels.tolist(), data.class_names) == (LABELS, names)


def test_an_accent_is_one_class_however_it_is_stored(load):
    assert load(text(table(labels=["café", "cafe\u0301"] * 4))).class_names == ["café"]


def test_a_set_that_lacks_a_class_keeps_the_given_mapping(load):
    content = text(table(labels=["cat", "ant"] * 4))
    data = load(content, class_names=["dog", "cat", "ant"])
    assert (data.labels.tolist(), data.class_names) == ([1, 2] * 4, ["dog", "cat", "ant"])
    with pytest.raises(ValueError, match=r"'ant'.*'dog' and 'cat'"):
        load(content, class_names=["dog", "cat"])


def test_decimal_commas_that_begin_far_down(load):
    rows = np.vstack([*[ROWS] * 7, ROWS / 8])
    content = text(table(label=None, rows=rows), sep=";", decimal=",", float_format="%g")
    np.testing.assert_array_equal(load(content).images.reshape(64, -1), rows.astype(np.float32), strict=True)


def test_the_header_gives_a_shape_that_is_not_square(load):
    content = text(table([f"{row}x{column}" for row in range(4) for column in range(9)]))
    np.testing.assert_array_equal(load(content).images, ROWS.reshape(8, 4, 9, 1))


def test_the_header_tells_planar_from_interleaved(load):
    images = ROWS[:, :27].reshape(8, 3, 3, 3)
    interleaved = table([f"p{pixel}_{colour}" for pixel in range(9) for colour in "rgb"], rows=ROWS[:, :27])
    np.testing.assert_array_equal(load(text(interleaved)).images, images)
    planes = np.moveaxis(images, -1, 1).reshape(8, -1)
    planar = table([f"{colour}{pixel}" for colour in "RGB" for pixel in range(9)], rows=planes)
    np.testing.assert_array_equal(load(text(planar)).images, images)
    with pytest.raises(ShapeNeeded, match="channels are interleaved"):
        load(text(table(NAMES[:27], rows=planes)))


@pytest.mark.parametrize("shape", [(5, 6), (3, 3, 3), (5, 2), (5, 7), (4, 4, 2)])
def test_shape_folds_other_rows(load, shape):
    rows = ROWS[:, : np.prod(shape)]
    content = text(table(NAMES[: rows.shape[1]], rows=rows))
    np.testing.assert_array_equal(load(content, shape=shape).images.reshape(8, -1), rows)
    assert load(content, shape=shape).labels.tolist() == LABELS


def test_rows_that_make_no_square_ask_for_the_shape(load):
    with pytest.raises(ShapeNeeded, match=r"\(8, 30\)"):
        load(text(table(NAMES[:30], rows=ROWS[:, :30])))


def with_line(number, change):
    lines = PLAIN.splitlines()
    lines[number - 1] = change(lines[number - 1])
    return "\n".join(lines)


BROKEN = {
    r"line 2: 36 values": with_line(2, lambda line: line.rpartition(",")[0]),
    r"line 1: 36 values": text(table(), header=False).replace(",0\n", "\n", 1),
    r"line 4: 38 values": with_line(4, lambda line: line + ",7"),
    r"line 9: .*truncated": PLAIN[:-40],
    r"line 4: .*'nan'": with_line(4, lambda line: line.rpartition(",")[0] + ",nan"),
    r"line 4: .*'inf'": with_line(4, lambda line: line.rpartition(",")[0] + ",inf"),
    r"line 4: .*'1,234'": with_line(4, lambda line: line.rpartition(",")[0] + ',"1,234"'),
    r"line 4: .*''": with_line(4, lambda line: line.rpartition(",")[0] + ","),
    r"'NA' in row 1": with_line(3, lambda line: "NA" + line[1:]),
    r"line 8: .*'oops'": text(table(), header=False).rpartition(",")[0] + ",oops",
    r"no rows": PLAIN.splitlines()[0],
    r"'Total' in row 8": PLAIN + "Total" + ",900" * 36,
    r"'garment'.*Rename the column of labels to `label`": text(table(label="garment")),
    r"Add a header": text(table(rows=ROWS | 1), header=False),
    r"'label', 'label'": text(table().assign(LABEL=1)),
    r"'kind', 'colour'": text(table(label="kind").assign(colour="red")),
    r"first or last": text(table(labels=0, rows=ROWS * 0), header=False),
    r"is truncated or damaged": gzip.compress(PLAIN.encode())[:-30],
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_table_is_named_with_the_cause(load, cause):
    with pytest.raises(ValueError, match=rf"a\.csv.*{cause}"):
        load(BROKEN[cause])


def test_a_missing_label_is_named_by_its_row_and_file(load):
    with pytest.raises(ValueError, match=r"label in row 1 of .*a\.csv is missing"):
        load(with_line(3, lambda line: line[1:]))


@pytest.mark.parametrize(("module", "limit"), [(streams, "MAX_UNPACKED_BYTES"), (streams, "MAX_LINE_BYTES")])
def test_limits(load, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 100)
    with pytest.raises(ValueError, match="limit"):
        load(gzip.compress(PLAIN.encode()))


@quick
@given(
    seed=st.integers(0, 1000),
    count=st.integers(1, 12),
    side=st.integers(3, 6),
    divisor=st.sampled_from([1, 256]),
    classes=st.sampled_from([[0, 1, 2], [7], ["NA", "a b", "x;y"]]),
    label_last=st.booleans(),
    header=st.booleans(),
    index=st.booleans(),
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "\t,"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_is_read_right_or_called_ambiguous(
    tmp_path_factory, seed, count, side, divisor, classes, label_last, header, index, marks, quoting
):
    random = np.random.default_rng(seed)
    rows, labels = random.integers(0, 256, (count, side**2)) / divisor, random.choice(classes, count).tolist()
    frame = table(NAMES[: side**2], at=side**2 * label_last, labels=labels, rows=rows)
    path = tmp_path_factory.getbasetemp() / "any.csv"
    frame.to_csv(path, header=header, index=index, sep=marks[0], decimal=marks[1], quoting=quoting)
    try:
        data = load_images(path, shape=(side, side))
    except ValueError as error:
        assert not header and "first or last" in str(error)
    else:
        np.testing.assert_array_equal(data.images.reshape(count, -1), rows)
        assert [data.class_names[label] if data.class_names else label for label in data.labels] == labels


@quick
@given(st.integers(0, len(PLAIN)), st.integers(0, 8), st.text(',;"\n\r\t\0\x1f #.-e9é', max_size=4))
def test_damage_gives_an_error_or_leaves_the_other_rows_alone(tmp_path_factory, start, length, insertion):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes((PLAIN[:start] + insertion + PLAIN[start + length :]).encode())
    try:
        images = load_images(path).images
    except ValueError as error:
        assert path.name in str(error)
    else:
        assert images.shape == IMAGES.shape
        assert (images != IMAGES).any(axis=(1, 2, 3)).sum() <= 1
