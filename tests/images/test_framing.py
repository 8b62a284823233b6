"""Resizing and cropping: exact for photographs, and in little memory for strips."""

import math
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from neuroprofile import Preprocess, load_images
from neuroprofile.images.framing import INTERPOLATIONS, Framing

PILLOWS = [name for name in INTERPOLATIONS if name != "keras"]


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def resized_whole_then_cropped(image, resize, crop, interpolation):
    """As torchvision's Resize and CenterCrop do it."""
    height, width = (resize * side // min(image.shape[:2]) for side in image.shape[:2])
    whole = Image.fromarray(image).resize((width, height), Image.Resampling[interpolation.upper()])
    top = round((height - crop) / 2)
    left = round((width - crop) / 2)
    return np.asarray(whole)[top : top + crop, left : left + crop]


@pytest.mark.parametrize("interpolation", PILLOWS)
@pytest.mark.parametrize("size", [(37, 50), (500, 333), (20, 320), (70, 2000)])
def test_photographs_and_panoramas_get_exactly_torchvisions_pixels(size, interpolation):
    image = noise(*size)
    found = Framing(resize=64, crop=56, interpolation=interpolation).of(Image.fromarray(image))
    assert np.array_equal(found, resized_whole_then_cropped(image, 64, 56, interpolation))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "hamming"])
@pytest.mark.parametrize("size", [(1, 4001), (4001, 1), (13, 700), (700, 13)])
def test_a_strip_gets_them_up_to_rounding(size, interpolation):
    image = noise(*size) // 2 + 64  # so that no filter overshoots the range between its two passes
    found = Framing(resize=32, crop=28, interpolation=interpolation).of(Image.fromarray(image))
    assert found.astype(int) == pytest.approx(resized_whole_then_cropped(image, 32, 28, interpolation), abs=1)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("options", [{"resize": 256, "crop": 224}, {"resize": (224, 224)}, {"crop": 224}])
@pytest.mark.parametrize("size", [(1, 40_000), (40_000, 1)])
def test_memory_does_not_depend_on_the_aspect_ratio(tmp_path, monkeypatch, size, options, interpolation):
    resize = Image.Image.resize

    def small_resize(picture, new_size, *more, **options):  # tracemalloc does not see Pillow's memory
        assert math.prod(new_size) <= 256 * 256
        return resize(picture, new_size, *more, **options)

    monkeypatch.setattr(Image.Image, "resize", small_resize)
    strip = np.full((*size, 3), 200, np.uint8)
    Image.fromarray(strip).save(tmp_path / "strip.png")
    preprocess = Preprocess(interpolation=interpolation, **options)
    tracemalloc.start()
    try:
        from_file = load_images(tmp_path / "strip.png", preprocess=preprocess).images
        from_array = preprocess.framing.of_array(strip)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
    assert from_array.shape == (224, 224, 3)
    assert from_array[111, 111] == pytest.approx(200)
    assert np.allclose(from_file[0], from_array)


def test_without_a_crop_a_strip_is_refused_by_name(tmp_path):
    Image.new("L", (4000, 1)).save(tmp_path / "strip.png")
    with pytest.raises(ValueError, match=r"strip\.png .* 256 x 1024000\. Add a --crop"):
        load_images(tmp_path / "strip.png", preprocess=Preprocess(resize=256))
