import gzip
import io
import json

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from PIL import Image

from neuroprofile import load_images
from neuroprofile.audit.settings import AuditSettings, changed
from neuroprofile.data.labels import index_by_name

IMAGES = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
FILES, LABELS, SITES = ["007", "b c", "café", "d"], ["dog", "cat", "dog", "cat"], ["NA", "a.b", "=1+1", "01"]
TABLE = pd.DataFrame({"file": [f"images/{name}.png" for name in FILES], "label": LABELS, "site": SITES})
CLEAN = TABLE.to_csv(index=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "set/images").mkdir(parents=True)
    for name, image in zip(FILES, IMAGES, strict=True):
        Image.fromarray(image).save(tmp_path / f"set/images/{name}.png")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "set"


def loaded(folder, content, **options):
    (folder / "list.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_images(folder / "list.txt", **options)


SAVED = {
    "clean": CLEAN,
    "with an index": TABLE.to_csv(),
    "R row names": TABLE.to_csv(index_label=False),
    "a line break in a cell": TABLE.assign(note="a,\nb;c").to_csv(index=False),
    "tabs in UTF-16": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "Excel": ("sep=;\n" + TABLE.to_csv(index=False, sep=";")).replace("\n", ";\r\n").encode("cp1252"),
    "a title and blank rows": "\ufeffExported, May,\n\n" + CLEAN.replace("\n", "\n,,\n"),
    "backslashes and capitals": CLEAN.replace("images/", ".\\Images\\")
    .replace("png", "PNG")
    .replace("file", "File Name"),
    "no folder or extension": CLEAN.replace("images/", "").replace(".png", "").replace("file", "ImageId"),
    "an unusual heading": CLEAN.replace("file", "scan"),
    "numbers and addresses": TABLE.assign(url="https://x/y.jpg", x1=0, y1=0, x2=1, y2=1).to_csv(index=False),
    "many numbers": TABLE.join(pd.DataFrame(np.ones((4, 64))).add_prefix("f")).to_csv(index=False),
    "an id that names other files": TABLE.assign(id=["007"] * 4)
    .rename(columns={"file": "scan"})
    .to_csv(index=False),
    "JSON": TABLE.to_json(orient="records"),
    **{f"JSON by {way}": TABLE.to_json(orient=way) for way in ("columns", "index", "split", "table")},
    "JSON indexed by file": TABLE.set_index("file").to_json(),
    "JSON with a record under each file": TABLE.set_index("file").to_json(orient="index"),
    "JSON with a list for each column": json.dumps(TABLE.to_dict("list"), indent=2),
    "labels in lists of one": TABLE.assign(label=[[name] for name in LABELS]).to_json(orient="records"),
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON Lines": "\n".join(map(json.dumps, TABLE.to_dict("records"))),
    "Parquet": TABLE.to_parquet(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_listing_as_people_save_it(folder, form):
    data = loaded(folder, SAVED[form])
    assert np.array_equal(data.images, IMAGES) and data.sources == [*TABLE.file]
    assert [data.class_names[k] for k in data.labels] == LABELS and [*data.columns["site"]] == SITES


def test_a_data_frame_counts_from_the_working_folder(folder):
    data = load_images(pd.DataFrame({"path": "set/" + TABLE.file, "y": [1.0, 0, 2, 0]}))
    assert np.array_equal(data.images, IMAGES) and [*data.labels] == [1, 0, 2, 0]


def test_listings_without_a_header(folder):
    assert [*loaded(folder, "images/d.png 3\nimages/007.png 1\n").labels] == [3, 1]
    assert loaded(folder, 'images/b c.png\n"images/d.png"\n').sources == ["images/b c.png", "images/d.png"]
    assert loaded(folder, "images/d,y\nimages/007,n\n").class_names == ["n", "y"]
    data = loaded(folder, "\n".join(TABLE.file))
    assert data.labels is None and np.array_equal(data.images, IMAGES)


def test_the_true_label_is_told_from_other_columns(folder):
    text = "id,TargetClass,TrueLabel,breed\nd,9,1,x\n007,9,2,y\n"
    assert [*loaded(folder, text).labels] == [1, 2]
    assert loaded(folder, text, label_column="Breed").class_names == ["x", "y"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            CLEAN.replace("/d.", "/x.").replace("007", "7"),
            "2 missing images among 4: 'images/7.png' .row 0. and 'images/x",
        ),
        ("id,x1,y1,x2,y2,label\n1,0,0,1,1,0\n2,0,0,1,1,1\n", "2 missing images"),
        ("images/x\nimages/y\nimages/d\n", "2 missing images among 3"),
        ("x\nd\n007\n", "1 missing image among 3"),
        ("scan,label\nx,1\nd,0\n007,0\n", "1 missing image among 3"),
        ("domain,file,label\nphoto,x.png,a\nsketch,y.png,b\n", "'x.png'"),
        (
            TABLE.join(pd.DataFrame(np.ones((4, 16))).add_prefix("f")).to_csv().replace("ages", ""),
            "4 missing",
        ),
        (CLEAN.replace("a.b", "a,b"), "more values than columns"),
        (CLEAN.replace("a.b", '"a.b'), "stray quote"),
        (CLEAN.replace(",cat,a", ",,a"), "label in row 1 .* is missing"),
        ("images/d.png,\nimages/007.png,cat\nimages/café.png,dog\n", "label in row 0 .* is missing"),
        (CLEAN.replace("site", "label"), "Two columns are named label"),
        ('{"images": [{"id": 1, "file_name": "d.png"}], "annotations": []}', "COCO's format"),
        ('{"a": [1], "b": [1, 2]}', "is valid JSON, but holds no list of records"),
        ("[1, 2]", "is valid JSON, but holds no list of records"),
        ("[]", "lists no images"),
        ('[{"file": "images/d.png"', "not valid JSON"),
        ('{"file": "images/d.png"}\n{"file": \n', "line 2, is not valid JSON"),
        ('{"classes": ["a", "b"], "labels": {"d": [{"label": 0}, {"label": 1}]}}', "has 2 labels"),
        ('[{"file": "d", "labels": ["a"]}, {"file": "007", "labels": ["a", "b"]}]', "Row 1 .* Multi-label"),
        ('[{"file": "d", "labels": [1, 1, 0]}]', "Multi-label"),
        ("file,cat,dog\nd,1,0\n007,1,1\n", "not one-hot: row 1 marks cat and dog. Multi-label"),
        ("file,cat,dog\nd,1,0\n007,0,0\n", "not one-hot: row 1 marks none"),
        (TABLE.to_parquet()[:-20], "is truncated or damaged"),
        ("before,after\nimages/d.png,images/007.png\n", "which holds the file names"),
    ],
)
def test_a_bad_listing_names_the_cause(folder, content, cause):
    with pytest.raises(ValueError, match=cause):
        loaded(folder, content)


def test_a_table_of_pixels_is_no_listing_whatever_its_title_or_labels(folder):
    table = pd.DataFrame(IMAGES[:, :4, :4, 0].reshape(4, -1)).add_prefix("pixel").assign(label=FILES[3:] * 4)
    assert np.array_equal(
        loaded(folder, "Images of digits\n" + table.to_csv(index=False)).images, IMAGES[:, :4, :4, :1]
    )


def test_a_name_that_two_pictures_fit_is_refused(folder):
    Image.fromarray(IMAGES[0]).save(folder / "images/d.jpg")
    with pytest.raises(ValueError, match=r"d\.jpg and d\.png"):
        loaded(folder, CLEAN.replace(".png", ""))


@pytest.mark.parametrize(
    "text",
    [
        "tench\ncrane\ncrane\n",
        "1: crane\n0: tench\n2: crane\n",
        '["tench", "crane", "crane"]',
        '{"1": "crane", "0": "tench", "2": "crane"}',
        '{"id2label": {"0": "tench", "1": "crane", "2": "crane"}}',
        "{0: 'tench',\n 1: 'crane',\n 2: 'crane'}",
        '{"crane (2)": 2, "tench": 0, "crane (1)": 1}',
    ],
)
def test_class_names_as_they_ship(tmp_path, text):
    (tmp_path / "names").write_text(text)
    assert changed({}, {"classes": "names"}, AuditSettings)["classes"] == ["tench", "crane (1)", "crane (2)"]


def test_a_label_may_be_a_synonym_or_a_synset_but_not_of_two_classes():
    names = ["n01440764 tench, Tinca tinca", "great white shark", "crane (2)", "crane (3)"]
    assert [*index_by_name(["Great_White_Shark", "n01440764", "tench", "crane (3)"], names, "x")] == [
        1,
        0,
        0,
        3,
    ]
    with pytest.raises(ValueError, match="matches the classes"):
        index_by_name(["crane"], names, "x")


def names_of(data):
    return [data.class_names[k] for k in data.labels]


def save(folder, names):
    for name, image in zip(names, IMAGES, strict=False):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / name)


@pytest.mark.parametrize("names", [["A/0", "a/0"], ["a/X", "a/x"]])
def test_names_that_differ_in_letter_case_alone_are_different_files(folder, names):
    save(folder, [f"{name}.png" for name in names])
    if (folder / f"{names[0]}.png").samefile(folder / f"{names[1]}.png"):
        pytest.skip("This file system ignores letter case.")
    for name, image in zip(names, IMAGES, strict=False):
        assert np.array_equal(loaded(folder, f"file\n{name}\n").images, [image])

    (folder / f"{names[0]}.png").unlink()
    with pytest.raises(ValueError, match=f"1 missing image among 2: '{names[0]}.png'"):
        loaded(folder, "file\n{}.png\n{}.png\n".format(*names))


def test_a_missing_file_is_not_taken_from_a_folder_in_another_letter_case(folder):
    save(folder, ["A/0.png", "a/1.png"])
    if (folder / "A").samefile(folder / "a"):
        pytest.skip("This file system ignores letter case.")
    with pytest.raises(ValueError, match=r"1 missing image among 2: 'A/1\.png'"):
        loaded(folder, "file\nA/0.png\nA/1.png\n")


SORTED_AS_TEXT = ["0", "1", "10", "11", *"23456789"]


@pytest.mark.parametrize(
    "labels", [["2", "10", "0", "9"], ["2.0", "10.0", "0.0", "9.0"], ["02", "10", "00", "09"]]
)
def test_a_number_written_as_text_is_the_class_of_that_name(folder, labels):
    pixels = pd.DataFrame(IMAGES[:, :4, :4, 0].reshape(4, -1)).add_prefix("pixel")
    sets = [
        loaded(folder, TABLE.assign(label=labels).to_csv(), class_names=SORTED_AS_TEXT),
        loaded(folder, pixels.assign(label=labels).to_csv(), class_names=SORTED_AS_TEXT),
        load_images((IMAGES, labels), class_names=SORTED_AS_TEXT),
        load_images((IMAGES, np.array(labels, bytes)), class_names=SORTED_AS_TEXT),
    ]
    for data in sets:
        assert list(data.labels) == [4, 2, 0, 11] and data.labels_are_names


def test_numbers_that_are_indices_stay_indices(folder):
    data = load_images((IMAGES, [2, 10, 0, 9]), class_names=SORTED_AS_TEXT)
    assert list(data.labels) == [2, 10, 0, 9] and not data.labels_are_names
    data = loaded(folder, TABLE.assign(label=[0, 1, 2, 1]).to_csv(), class_names=["1", "2", "3"])
    assert list(data.labels) == [0, 1, 2, 1] and not data.labels_are_names


ONE_HOT = pd.DataFrame({"dog": [1, 0, 1, 0], "ant": 0, "cat": [0, 1, 0, 1]})


@pytest.mark.parametrize(
    "columns",
    [
        ONE_HOT.add_prefix(" "),
        ONE_HOT.astype(float),
        ONE_HOT.map("{:.3e}".format),
        ONE_HOT.astype(bool).add_prefix("label_").assign(night=[1, 1, 0, 0]),
    ],
)
def test_a_column_for_each_class(folder, columns):
    text = TABLE.drop(columns="label").join(columns).to_csv(index=False)
    data = loaded(folder, text)
    assert data.class_names == ["dog", "ant", "cat"] and list(data.labels) == [0, 2, 0, 2]
    assert list(loaded(folder, text, class_names=["ant", "cat", "dog"]).labels) == [2, 1, 2, 1]


def test_one_hot_columns_are_told_from_other_columns(folder):
    files = TABLE[["file"]]
    text = files.join(ONE_HOT).assign(night=[1, 1, 0, 0]).to_csv()
    assert names_of(loaded(folder, text, class_names=["cat", "dog", "ant"])) == LABELS
    assert loaded(folder, text, label_column="").labels is None
    assert names_of(loaded(folder, files.join(ONE_HOT.set_axis(list("xzy"), axis=1)).to_csv())) == list(
        "xyxy"
    )
    assert list(loaded(folder, files.assign(label=ONE_HOT.to_numpy().tolist()).to_csv()).labels) == [
        0,
        2,
        0,
        2,
    ]


@pytest.mark.parametrize(
    "labels", [[0, 2, 0, 2], LABELS, [{"label": k, "confidence": 1} for k in (0, 2, 0, 2)]]
)
def test_fiftyones_export(folder, labels):
    (folder / "images").rename(folder / "data")
    content = {"classes": ["dog", "ant", "cat"], "labels": dict(zip(FILES, labels, strict=True))}
    (folder / "labels.json").write_text(json.dumps(content, indent=4))
    for source in (folder / "labels.json", folder):
        data = load_images(source)
        assert np.array_equal(data.images, IMAGES) and list(data.labels) == [0, 2, 0, 2]
        assert data.class_names == content["classes"]


def test_json_that_maps_files_to_labels(folder):
    for text in (TABLE.set_index("file").label.to_json(), TABLE[["file", "label"]].to_json(orient="values")):
        data = loaded(folder, text)
        assert np.array_equal(data.images, IMAGES) and names_of(data) == LABELS


def encoded(image):
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "PNG")
    return stream.getvalue()


def hub_file(path, cells, labels=(0, 2, 0, 2)):
    features = {"image": {"_type": "Image"}, "label": {"names": ["dog", "ant", "cat"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"image": cells, "label": labels, "site": SITES}, metadata=metadata)
    pyarrow.parquet.write_table(table, path)
    return path


@pytest.mark.parametrize(
    "cells",
    [
        [{"bytes": encoded(image), "path": f"elsewhere/{k}.png"} for k, image in enumerate(IMAGES)],
        [{"bytes": encoded(image), "path": None} for image in IMAGES],
        [encoded(image) for image in IMAGES],
        [{"bytes": None, "path": name} for name in TABLE.file],
    ],
)
def test_the_hubs_parquet_files(folder, monkeypatch, cells):
    path = hub_file(folder / "test.parquet", cells)
    data = load_images(path)
    assert np.array_equal(data.images, IMAGES) and list(data.columns["site"]) == SITES
    assert data.class_names == ["dog", "ant", "cat"] and list(data.labels) == [0, 2, 0, 2]
    assert list(load_images(path, class_names=["ant", "cat", "dog"]).labels) == [2, 1, 2, 1]
    assert list(load_images(path, class_names=["Hund", "Ameise", "Katze"]).labels) == [0, 2, 0, 2]
    monkeypatch.chdir(folder)
    assert np.array_equal(load_images(pd.read_parquet(path)).images, IMAGES)
    assert load_images(hub_file(path, cells, labels=[-1] * 4)).labels is None


def test_a_row_without_its_picture_is_named(folder):
    cells = [encoded(IMAGES[0]), encoded(IMAGES[1]), None, encoded(IMAGES[3])]
    with pytest.raises(ValueError, match=r"Row 2 .* has no embedded image"):
        load_images(hub_file(folder / "test.parquet", cells))
