import gzip
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neuroprofile import load_images
from neuroprofile.data.labels import index_by_name
from neuroprofile.runs.settings import AuditSettings, changed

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
            "2 missing pictures among 4: 'images/7.png' .row 0. and 'images/x",
        ),
        ("id,x1,y1,x2,y2,label\n1,0,0,1,1,0\n2,0,0,1,1,1\n", "2 missing pictures"),
        ("images/x\nimages/y\nimages/d\n", "2 missing pictures among 3"),
        ("x\nd\n007\n", "1 missing picture among 3"),
        ("scan,label\nx,1\nd,0\n007,0\n", "1 missing picture among 3"),
        ("domain,file,label\nphoto,x.png,a\nsketch,y.png,b\n", "'x.png'"),
        (
            TABLE.join(pd.DataFrame(np.ones((4, 16))).add_prefix("f")).to_csv().replace("ages", ""),
            "4 missing",
        ),
        (CLEAN.replace("a.b", "a,b"), "more values than columns"),
        (CLEAN.replace("a.b", '"a.b'), "stray quote"),
        (CLEAN.replace(",cat,a", ",,a"), "lack one in row 1"),
        (CLEAN.replace("site", "label"), "Two columns are named label"),
        ("before,after\nimages/d.png,images/007.png\n", "Name the one with the files"),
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
    with pytest.raises(ValueError, match="fits the classes"):
        index_by_name(["crane"], names, "x")
