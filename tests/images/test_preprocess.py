import numpy as np
import pytest
from PIL import Image

from neuroprofile import Preprocess, load_images
from neuroprofile.images.framing import framed

COLOUR = np.random.default_rng(0).integers(0, 256, (3, 30, 45, 3), np.uint8)


def test_the_arithmetic_by_hand():
    preprocess = Preprocess(scale=0.5, mean=(1, 2, 3), std=(1, 2, 4), bgr=True)
    assert preprocess.normalised(np.float32([[[[10, 20, 30]]]])).ravel().tolist() == [14, 4, 0.5]
    assert Preprocess(mean=1, std=2).normalised(np.float32([[5, 7]])).tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("options", "size", "box"),
    [
        ({"resize": 20, "crop": 16}, (30, 20), (7, 2, 23, 18)),
        ({"resize": 15, "crop": (10, 15), "interpolation": "bicubic"}, (22, 15), (4, 2, 19, 12)),
        ({"resize": (8, 9)}, (9, 8), (0, 0, 9, 8)),
        ({"crop": 33}, (45, 30), (6, -1, 39, 32)),
    ],
)
def test_files_and_arrays_are_resized_and_cropped_alike(tmp_path, options, size, box):
    preprocess = Preprocess(**options)
    method = Image.Resampling[preprocess.interpolation.upper()]
    expected = [np.asarray(Image.fromarray(image).resize(size, method).crop(box)) for image in COLOUR]
    (tmp_path / "pictures").mkdir()
    for number, image in enumerate(COLOUR):
        Image.fromarray(image).save(tmp_path / f"pictures/{number}.png")
    np.save(tmp_path / "array.npy", COLOUR)
    for name in ("pictures", "array.npy"):
        assert np.array_equal(load_images(tmp_path / name, preprocess=preprocess).images, expected)
    assert framed(COLOUR / 2, preprocess.framing)[:] == pytest.approx(np.divide(expected, 2), abs=2)


def test_an_array_of_the_final_size_is_not_zoomed_again():
    assert framed(COLOUR, Preprocess(resize=60, crop=(30, 45)).framing) is COLOUR


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": (1, 0, 1)}, "std must be a finite number above 0"),
        ({"mean": "imagenet"}, "mean must be a finite number"),
        ({"mean": (1, 2), "std": (1, 2, 3)}, "2 values, but std has 3"),
        ({"resize": 22.4}, "resize must be a whole number"),
        ({"crop": (1, 2, 3)}, "crop must be one length"),
        ({"interpolation": "cubic"}, "one of bilinear, bicubic"),
    ],
)
def test_bad_values_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Preprocess(**options)


def test_three_means_do_not_spread_a_grey_image():
    with pytest.raises(ValueError, match=r"3 channels.*\(30, 45, 1\)"):
        Preprocess(mean=(1, 2, 3)).normalised(COLOUR[..., :1])
