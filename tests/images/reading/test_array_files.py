import gzip
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from neuroprofile.data import streams
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.images.reading import arrays
from neuroprofile.images.reading.loading import load_for_shape, load_images

GREY = np.random.default_rng(0).integers(0, 256, (6, 5, 5, 1), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
LABELS = np.array([2, 0, 1, 1, 0, 2], dtype=np.uint8)
TYPE_CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}
quick = settings(derandomize=True, database=None, deadline=None, max_examples=30)


def idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, TYPE_CODES[array.dtype.str[1:]], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def assert_holds(data, images, labels=LABELS):
    np.testing.assert_array_equal(data.images, images, strict=True)
    if labels is None:
        assert data.labels is None
    else:
        np.testing.assert_array_equal(data.labels, np.asarray(labels, np.int64), strict=True)


@pytest.fixture
def npy(tmp_path):
    def saved(array, name="a.npy"):
        np.save(tmp_path / name, array)
        return tmp_path / name

    return saved


@pytest.mark.parametrize(
    ("images_name", "labels_name", "pack"),
    [
        ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte", bytes),
        ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz", gzip.compress),
        ("t10k-images.idx3-ubyte", "t10k-labels.idx1-ubyte", bytes),
        ("t10k-images-idx3-ubyte.gz", "t10k-labels.idx1-ubyte", bytes),
    ],
)
def test_idx_takes_labels_from_the_file_beside_it(tmp_path, images_name, labels_name, pack):
    (tmp_path / images_name).write_bytes(pack(idx(GREY[..., 0])))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS[::-1]))
    assert_holds(load_images(tmp_path / images_name), GREY, None)
    (tmp_path / labels_name).write_bytes(pack(idx(LABELS)))
    assert_holds(load_images(tmp_path / images_name), GREY)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(idx(COLOUR))[:700], "is truncated or damaged"),
        (b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (idx(GREY)[:-1], "states 150 bytes, but the file holds only 149"),
        (idx(GREY) + b"\0", "holds more"),
        (struct.pack(">4I", 0x803, 2**20, 100, 100), "holds only 0"),
        (struct.pack(">4I", 0x803, 2**31, 2**31, 28), "limit"),
        (idx(LABELS), "does not hold images"),
        (b"", "empty"),
        (b"\x80\x04\x95\x01\x02", "format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "broken.gz").write_bytes(content)
    with pytest.raises(ValueError, match=rf"broken\.gz.*{cause}"):
        load_images(tmp_path / "broken.gz")


@quick
@given(
    hnp.arrays(
        st.sampled_from(list(TYPE_CODES)),
        hnp.array_shapes(min_dims=3, max_dims=3),
        elements=st.integers(0, 127),
    ),
    st.sampled_from([bytes, gzip.compress]),
    st.floats(0, 1, exclude_max=True),
)
def test_any_idx_is_read_whole_and_refused_when_cut(tmp_path_factory, array, pack, kept):
    path, content = tmp_path_factory.getbasetemp() / "any.idx", pack(idx(array))
    path.write_bytes(content)
    assert_holds(load_images(path, shape=array.shape[1:]), array[..., None].astype(np.uint8), None)
    path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(ValueError, match=r"any\.idx"):
        load_images(path)


@quick
@given(st.integers(0, 15), st.integers(0, 255))
def test_a_changed_idx_header_gives_the_same_pixels_or_an_error(tmp_path_factory, position, byte):
    path, content = tmp_path_factory.getbasetemp() / "changed.idx", bytearray(idx(GREY[..., 0] // 2))
    content[position] = byte
    path.write_bytes(content)
    try:
        assert_holds(load_images(path), GREY // 2, None)
    except ValueError as error:
        assert path.name in str(error)


@pytest.mark.parametrize(
    ("stored", "images"),
    [
        (GREY, GREY),
        (GREY[..., 0], GREY),
        (GREY.reshape(6, -1), GREY),
        (np.asfortranarray(GREY.reshape(6, -1)), GREY),
        (np.moveaxis(GREY, -1, 1).copy(), GREY),
        (np.moveaxis(COLOUR, -1, 1).copy(), COLOUR),
        (COLOUR / np.float32(255), COLOUR / np.float32(255)),
    ],
)
def test_npy_stays_on_disk_in_any_layout(npy, stored, images):
    data = load_images(npy(stored))
    assert_holds(data, images, None)
    assert isinstance(data.images, np.memmap)


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (GREY.astype(">i4"), np.uint8),
        (GREY.astype(np.float32), np.uint8),
        (GREY > 100, np.uint8),
        (GREY // 2 - np.int16(5), np.float32),
        (GREY.astype(np.uint16) * 257, np.float32),
        (GREY / 4, np.float32),
    ],
)
def test_values_are_never_rescaled(npy, stored, dtype):
    assert_holds(load_images(npy(stored)), stored.astype(dtype), None)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_pixel_that_is_not_finite_names_its_row(npy, bad):
    images = GREY / 2
    images[4, 1, 1] = bad
    with pytest.raises(ValueError, match=r"a\.npy.*row 4"):
        load_images(npy(images))


@pytest.mark.parametrize(
    "names",
    [
        ("x_train", "y_train"),
        ("X", "y"),
        ("my_images", "my_labels"),
    ],
)
def test_npy_takes_labels_from_its_partner(npy, names):
    npy(LABELS[::-1], "y_other.npy")
    npy(LABELS, f"{names[1]}.npy")
    assert_holds(load_images(npy(GREY, f"{names[0]}.npy")), GREY)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": GREY, "y": LABELS},
        {"X": GREY, "Y": LABELS[:, None]},
        {"images": GREY, "labels": np.eye(3)[LABELS], "image_ids": np.array([None])},
        {"x_test": GREY, "y_test": LABELS.astype(float)},
        {"data": GREY, "target": np.array([b"a", b"b", b"c"])[LABELS]},
        {"arr_0": GREY, "arr_1": np.array(["NA", "None", "cat"])[LABELS]},
    ],
)
def test_npz_by_its_usual_keys(tmp_path, arrays):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    assert_holds(load_images(tmp_path / "a.npz"), GREY)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_train": GREY, "y_train": LABELS, "x_test": GREY, "y_test": LABELS}, "x_test.*file of its own"),
        ({"x": GREY.astype(object)}, "object array"),
        ({"x": GREY, "y": LABELS.astype(object)}, "object array"),
        ({"x": GREY, "y": LABELS[:5]}, "6 images"),
        ({"x": GREY, "y": LABELS - 1.0}, "'-1.0' in row 1"),
        ({"x": GREY, "y": LABELS + 0.5}, "'2.5' in row 0"),
        ({"x": GREY, "y": np.ones((6, 3))}, "one-hot"),
        ({"x": GREY[:0]}, "does not hold images"),
        ({"x": GREY.astype(complex)}, "Give a numeric array"),
        ({}, "without NumPy arrays"),
    ],
)
def test_npz_that_cannot_serve(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=rf"a\.npz.*{cause}"):
        load_images(tmp_path / "a.npz")


def test_npy_of_objects_or_cut_short(npy):
    with pytest.raises(ValueError, match="object array"):
        load_images(npy(GREY.astype(object)))
    path = npy(GREY)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="may be truncated"):
        load_images(path)


def test_integer_labels_stay_and_class_names_must_cover_them(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=GREY, y=LABELS + 1)
    assert load_images(path).class_names is None
    data = load_images(path, class_names=("d", "c", "b", "a"))
    assert_holds(data, GREY, LABELS + 1)
    assert data.class_names == ["d", "c", "b", "a"]
    with pytest.raises(ValueError, match=r"'3' in row 0.*from 0 to 2"):
        load_images(path, class_names=["a", "b", "c"])


@pytest.mark.parametrize(
    ("stored", "images"),
    [
        (GREY[:, :3].reshape(6, -1), GREY[:, :3]),
        (np.moveaxis(COLOUR[:, :5, :4], -1, 1), COLOUR[:, :5, :4]),
        (np.tile(COLOUR[0], (2, 2, 1)), np.tile(COLOUR[0], (1, 2, 2, 1))),
        (GREY[0, ..., 0], GREY[:1]),
    ],
)
def test_shape_settles_an_ambiguous_layout(npy, stored, images):
    with pytest.raises(ShapeNeeded, match="--set image_shape=H,W,C"):
        load_images(npy(stored))
    assert_holds(load_images(npy(stored), shape=images.shape[1:]), images, None)
    with pytest.raises(ValueError, match="not fit") as caught:
        load_images(npy(stored), shape=(7, 9))
    assert not isinstance(caught.value, ShapeNeeded)


def test_flat_colour_rows_are_never_folded_in_silence(npy):
    path = npy(COLOUR.reshape(6, -1))
    with pytest.raises(ShapeNeeded, match="channels are interleaved"):
        load_images(path)
    with pytest.raises(ShapeNeeded, match="channels are interleaved"):
        load_for_shape(path, (8, 8, 3))
    assert_holds(load_images(path, shape=(8, 8, 3)), COLOUR, None)
    assert_holds(load_images(npy(np.moveaxis(COLOUR, -1, 1).reshape(6, -1)), shape=(3, 8, 8)), COLOUR, None)


@pytest.mark.parametrize(
    "labels",
    [LABELS.tolist(), np.eye(3)[LABELS], np.array(["a", "b", "c"], object)[LABELS], None],
)
def test_arrays_in_memory_are_read_as_a_file_is_and_left_alone(labels):
    doubles = np.moveaxis(COLOUR, -1, 1).astype(float)
    for images in (doubles, doubles.tolist()):
        data = load_for_shape(images if labels is None else (images, labels), (8, 8, 3))
        assert_holds(data, COLOUR, None if labels is None else LABELS)
    np.testing.assert_array_equal(doubles, np.moveaxis(COLOUR, -1, 1).astype(float), strict=True)


@pytest.mark.parametrize("labels", [LABELS[:5], ["a", None, "b"] * 2, [0, np.nan, 1] * 2])
def test_errors_name_the_images_given(labels):
    with pytest.raises(ValueError, match="the images given"):
        load_for_shape((GREY, labels), None)


@pytest.mark.parametrize(
    "arguments",
    [
        {"shape": (5,)},
        {"shape": (0, 5)},
        {"shape": "5,5"},
        {"class_names": "ab"},
        {"class_names": []},
    ],
)
def test_bad_arguments(npy, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        load_images(npy(GREY), **arguments)


def test_a_missing_file_and_a_zip_of_pictures(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        load_images(tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cat/1.png", "")
    with pytest.raises(ValueError, match="Unpack"):
        load_images(tmp_path / "a.zip")


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_UNPACKED_BYTES", "MAX_IMAGE_PIXELS"])
def test_limits(tmp_path, monkeypatch, limit):
    np.savez_compressed(tmp_path / "a.npz", x=GREY)
    monkeypatch.setattr(arrays if limit == "MAX_IMAGE_PIXELS" else streams, limit, 20)
    with pytest.raises(ValueError, match=r"a\.npz.*limit"):
        load_images(tmp_path / "a.npz")


def test_importing_stays_light():
    code = "import sys, neuroprofile.images.reading.loading, neuroprofile.study.builtin\n"
    code += "sys.exit(bool({'tensorflow', 'sklearn'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "names", ["imgs labels", "image label", "inputs targets", "xtest ytest", "x classes"]
)
def test_usual_names_for_images_and_labels(tmp_path, names):
    arrays = dict(zip(names.split(), (np.ones((2, 9, 9)), [1, 0]), strict=True))
    np.savez(tmp_path / "both.npz", **arrays)
    for name, values in arrays.items():
        np.save(tmp_path / name, values)
    for file in ("both.npz", f"{names.split()[0]}.npy"):
        assert load_images(tmp_path / file).labels.tolist() == [1, 0]
