import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from neuroprofile import Preprocess
from neuroprofile.images.reading.loading import images_for, load_images
from neuroprofile.storage import mapped as on_disk

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 5), np.uint8)


@pytest.mark.parametrize("name", ["bytes.npy", "doubles.npy", "fractions.npy", "packed.npz", "images.gz"])
def test_a_large_array_stays_on_disk_and_has_the_same_values(tmp_path, monkeypatch, name):
    np.save(tmp_path / "bytes.npy", IMAGES)
    np.save(tmp_path / "doubles.npy", IMAGES.astype(float))
    np.save(tmp_path / "fractions.npy", IMAGES / 7)
    np.savez_compressed(tmp_path / "packed.npz", x=IMAGES, y=range(6))
    (tmp_path / "images.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, 6, 5, 5) + IMAGES.tobytes()))
    monkeypatch.setattr(on_disk, "LARGE_BYTES", 10)
    lazy, whole = load_images(tmp_path / name, lazy=True).images, load_images(tmp_path / name).images
    assert not isinstance(lazy, np.ndarray)
    for index in (slice(None), [4, 1], 2):
        np.testing.assert_array_equal(lazy[index], whole[index], strict=True)


def test_a_picture_is_decoded_only_when_its_row_is_read(tmp_path):
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    (tmp_path / "3.png").write_text("damaged")
    images = load_images(tmp_path, shape=(5, 5, 1), lazy=True).images
    assert np.array_equal(images[[5, 0]][..., 0], IMAGES[[5, 0]])
    with pytest.raises(ValueError, match=r"3\.png cannot be read"):
        images[2:4]


@pytest.mark.parametrize("image", [IMAGES[0], IMAGES[0] * np.uint16(257)])
def test_a_picture_to_score_is_opened_once(tmp_path, monkeypatch, image):
    Image.fromarray(image).save(path := tmp_path / "a.png")
    opened, real = [], open
    monkeypatch.setattr("builtins.open", lambda *given, **more: opened.append(given) or real(*given, **more))
    images = images_for(path, (5, 5, 1), Preprocess()).images
    assert images[:].tolist() == images[[0]].tolist() == IMAGES[:1, ..., None].tolist()
    assert opened == [(str(path), "rb")]


def test_the_callers_picture_is_left_as_it_was(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as picture:
        images = images_for(picture, (5, 5, 1), Preprocess()).images
        assert np.array_equal(images[0, ..., 0], np.rot90(IMAGES[0], -1))
        assert np.array_equal(picture, IMAGES[0]) and picture.getexif()[0x0112] == 6
