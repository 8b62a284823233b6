import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neuroprofile.data import streams as limits
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.images.reading.loading import load_images

COLOUR = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


@pytest.fixture
def save(tmp_path):
    def saved(name, picture=COLOUR, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(path, **options)
        return path

    return saved


def test_a_folder_per_class_among_stray_files(tmp_path, save):
    for name in ("dog/b.png", "dog/more/a.png", "cat/z.JPG", "cat/.cache/a.png", ".git/a.png"):
        save(name)
    save("dog/grey.png", GREY)
    (tmp_path / "__MACOSX").mkdir()
    for name in (".DS_Store", "README.md", "cat/._a.png", "cat/Thumbs.db", "dog/README.txt"):
        (tmp_path / name).write_text("not a picture")
    data = load_images(tmp_path)
    assert data.sources == ["cat/z.JPG", "dog/b.png", "dog/grey.png", "dog/more/a.png"]
    assert (data.labels.tolist(), data.class_names) == ([0, 1, 1, 1], ["cat", "dog"])
    np.testing.assert_array_equal(data.images[1:3], np.array([COLOUR, np.dstack([GREY] * 3)]), strict=True)


def test_folders_sort_as_text_and_the_mapping_is_shown(tmp_path, save):
    for number in range(12):
        save(f"{number}/a.png")
    data = load_images(tmp_path)
    assert data.class_names == ["0", "1", "10", "11", *"23456789"]
    assert "2 = 10, 3 = 11, 4 = 2" in repr(data)


def test_a_set_that_lacks_a_class_keeps_the_given_mapping(tmp_path, save):
    save("cafe\u0301/a.png")
    save("dog/a.png")
    assert load_images(tmp_path, class_names=["ant", "dog", "café"]).labels.tolist() == [2, 1]
    with pytest.raises(ValueError, match=r"'dog'.*'ant' and 'café'"):
        load_images(tmp_path, class_names=["ant", "café"])


def test_an_empty_class_keeps_its_place(tmp_path, save):
    save("b/a.png")
    (tmp_path / "a").mkdir()
    assert load_images(tmp_path).labels.tolist() == [1]


def test_a_flat_folder_and_a_single_picture_have_no_labels(tmp_path, save):
    for path in (save("a.png", GREY), tmp_path):
        data = load_images(path)
        assert (data.labels, data.sources, data.images.shape) == (None, ["a.png"], (1, 4, 6, 1))


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_exif_rotation_is_applied(save, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(load_images(save(name, exif=exif)).images[0], np.rot90(COLOUR, -1))


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        *[(f"a.{suffix}", GREY.astype(np.uint16) * 257, GREY) for suffix in ("png", "tiff", "pgm")],
        ("a.tiff", GREY / np.float32(7), GREY / np.float32(7)),
        ("a.png", GREY > 99, (GREY > 99) * np.uint8(255)),
        ("a.png", np.dstack([COLOUR, GREY]), COLOUR),
        ("a.png", np.dstack([GREY, GREY[::-1]]), GREY),
        ("a.png", np.dstack([GREY * 0, GREY]), 255 - GREY),
        ("a.png", Image.fromarray(COLOUR).quantize(), COLOUR),
        ("a.gif", GREY, GREY),
        ("a.tiff", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
    ],
)
def test_picture_modes(save, name, picture, expected):
    np.testing.assert_array_equal(
        load_images(save(name, picture)).images[0], np.atleast_3d(expected), strict=True
    )


def test_mixed_sizes_need_a_shape_and_are_converted_to_it(tmp_path, save):
    save("a/1.png", np.full((4, 6), 90, np.uint8))
    save("b/1.png", np.full((9, 9, 3), 200, np.uint8))
    with pytest.raises(ShapeNeeded, match=r"\(4, 6\).*\(9, 9\)"):
        load_images(tmp_path)
    for shape, channels in [((3, 5), 3), ((3, 5, 1), 1), ((3, 5, 3), 3)]:
        images = load_images(tmp_path, shape=shape).images
        assert images.shape == (2, 3, 5, channels)
        assert (images[0] == 90).all() and (images[1] == 200).all()


def test_a_truncated_or_unreadable_picture_is_named(tmp_path, save):
    path = save("cat/a.png")
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(ValueError, match=r"a\.png cannot be read"):
        load_images(tmp_path)
    path.rename(path.with_suffix(".HEIC"))
    with pytest.raises(ValueError, match=r"a\.HEIC cannot be read"):
        load_images(tmp_path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "no image files"),
        (["a.png", "b/a.png"], "outside"),
        (["train/a/a.png", "test/a/a.png"], "not classes"),
    ],
)
def test_folders_that_are_not_one_set(tmp_path, save, names, cause):
    for name in names:
        save(name)
    with pytest.raises(ValueError, match=cause):
        load_images(tmp_path)


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "a.pgm").write_text(f"P5 {side} {side} 255\n")
    with pytest.raises(ValueError, match=r"a\.pgm.*limit"):
        load_images(tmp_path)


def test_pictures_over_the_limit_fit_at_a_smaller_shape(tmp_path, save, monkeypatch):
    save("a.png")
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 20)
    with pytest.raises(ValueError, match="limit"):
        load_images(tmp_path)
    assert load_images(tmp_path, shape=(2, 2)).images.shape == (1, 2, 2, 3)


FILES = ["cat/0.png", "cat/1.png", "dog/2.png"]
CORRECTED = pd.DataFrame({"file_name": FILES, "label": ["cat", "dog", "dog"]})


@pytest.fixture
def pets(tmp_path, save):
    for name in FILES:
        save(name)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", CORRECTED.to_csv(index=False).encode()),
        ("metadata.csv", CORRECTED.assign(label=[0, 1, 1]).to_csv(index=False).encode()),
        ("metadata.jsonl", CORRECTED.to_json(orient="records", lines=True).encode()),
        ("metadata.parquet", CORRECTED.to_parquet()),
        ("_classes.csv", b"filename, cat, dog\ncat/0.png, 1, 0\ncat/1.png, 0, 1\ndog/2.png, 0, 1\n"),
    ],
    ids=range(5),
)
def test_the_labels_in_a_folders_table_overrule_its_subfolders(pets, name, content):
    (pets / name).write_bytes(content)
    data = load_images(pets)
    assert data.sources == FILES and data.labels.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"file_name": ["gone.png"], "text": ["A caption"]}),
        pd.DataFrame({"class": ["cat", "dog"], "description": ["Purrs", "Barks"]}),
        pd.DataFrame({"file_name": FILES, "night": [1, 1, 0], "blurred": [1, 0, 0]}),
        pd.DataFrame({"file_name": FILES, "target": [7, 7, 3]}),
        pd.DataFrame({"file_name": FILES, "label": [0, 0, 1]}),
    ],
)
def test_class_folders_hold_where_the_table_has_no_other_labels(pets, table):
    table.to_csv(pets / "metadata.csv", index=False)
    data = load_images(pets)
    assert data.class_names == ["cat", "dog"] and data.labels.tolist() == [0, 0, 1]


def test_a_folders_table_may_have_its_labels_under_any_heading(pets):
    CORRECTED.rename(columns={"label": "species"}).to_csv(pets / "metadata.csv", index=False)
    assert load_images(pets, label_column="species").labels.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"metadata.csv": CORRECTED[:2]}, "differ by 1 image: dog/2.png"),
        ({"metadata.csv": CORRECTED.replace("dog/2.png", "dog/3.png")}, "metadata.csv lists 1 missing"),
        ({"metadata.csv": CORRECTED.rename(columns={"label": "category"})}, "disagree"),
        ({"metadata.csv": CORRECTED, "_classes.csv": CORRECTED}, "one of these files"),
        ({"dog/metadata.csv": pd.DataFrame({"file_name": ["2.png"], "label": ["cat"]})}, "are not classes"),
    ],
)
def test_a_folder_whose_labels_are_in_doubt_is_refused(pets, tables, cause):
    for name, table in tables.items():
        table.to_csv(pets / name, index=False)
    with pytest.raises(ValueError, match=cause):
        load_images(pets)
