import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance
from scipy.signal import convolve2d

from neuroprofile import Blur, Brightness, Contrast, GaussianNoise, Jpeg, Occlusion, find_failures
from neuroprofile.changes.copies import Copies, TransformedInputs
from neuroprofile.data.dataset import Split
from neuroprofile.images.pixel_range import pixel_range_of, scale_problem
from neuroprofile.images.resampling import fill_for

KINDS = [Blur, GaussianNoise, Brightness, Contrast, Jpeg, Occlusion]
PICTURES = np.random.default_rng(0).integers(0, 256, (3, 20, 30, 3), np.uint8)


def strongest(family, images, step=-1):
    split = Split(images, np.zeros(len(images), int), np.arange(len(images)))
    grid = family.grid(images.shape[1:])
    return TransformedInputs(split, family.fitted_to(images), grid.iloc[[step] * len(images)], 0)[:]


def test_blur_is_a_gaussian_kernel_on_each_channel_with_a_mirrored_border():
    bell = np.exp(-0.5 * (np.arange(-6, 7) / 1.5) ** 2)
    kernel = np.outer(bell, bell) / bell.sum() ** 2
    expected = convolve2d(PICTURES[1, :, :, 2], kernel, "same", "symm")
    assert strongest(Blur(limit=1.5), PICTURES)[1, :, :, 2] == pytest.approx(expected, abs=1e-3)


def test_brightness_and_contrast_agree_with_pillow():
    grey = PICTURES[..., :1]
    for family, enhancer in ((Brightness, ImageEnhance.Brightness), (Contrast, ImageEnhance.Contrast)):
        for step, factor in ((-2, 1.5), (-1, 0.5)):
            expected = np.array(enhancer(Image.fromarray(grey[1, :, :, 0])).enhance(factor))
            assert strongest(family(limit=0.5), grey, step)[1, :, :, 0] == pytest.approx(expected, abs=1.3)


def test_jpeg_is_the_file_that_pillow_writes():
    Image.fromarray(PICTURES[2]).save(stream := io.BytesIO(), "JPEG", quality=20)
    assert np.array_equal(strongest(Jpeg(), PICTURES)[2], Image.open(stream))


def test_noise_has_the_stated_deviation_and_differs_between_images():
    added = strongest(GaussianNoise(pixel_range=(0, 200)), np.full((2, 100, 100, 1), 100.0)) - 100
    assert (added.mean(), added.std()) == pytest.approx((0, 20), abs=0.4)
    assert abs(np.corrcoef(added.reshape(2, -1))[0, 1]) < 0.05


def test_an_occlusion_is_a_whole_grey_square_that_contains_the_milder_ones():
    large, small = (strongest(Occlusion(), PICTURES, step) == 127.5 for step in (-1, 4))
    assert large.sum(axis=(1, 2, 3)).tolist() == [8 * 8 * 3] * 3
    assert small.sum() == 3 * 4 * 4 * 3 and large[small].all()


@pytest.mark.parametrize("kind", KINDS)
@settings(derandomize=True, deadline=None, max_examples=8)
@given(
    channels=st.sampled_from([(), (1,), (2,), (3,), (4,)]),
    low_high=st.sampled_from([(0, 1), (-1, 1), (0, 4095)]),
)
def test_a_change_is_the_same_on_any_pixel_range_and_stays_inside_it(kind, channels, low_high):
    images, (low, high) = np.random.default_rng(0).integers(0, 256, (2, 9, 11, *channels)), low_high
    changed = strongest(kind(pixel_range=low_high), low + images / 255 * (high - low))
    assert changed.shape == images.shape and low <= changed.min() and changed.max() <= high
    assert (changed - low) / (high - low) * 255 == pytest.approx(strongest(kind(), images), abs=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_the_search_finds_each_images_first_failing_strength(kind, toy):
    net, images, labels = toy
    grid = kind().grid(images.shape[1:])
    wrong = np.array(
        [net.trace(strongest(kind(), images, k)).predictions != labels for k in range(len(grid))]
    )
    failing = np.flatnonzero(wrong.any(axis=0))
    expected = {row: grid.strength[wrong[:, row].argmax()] for row in failing if row}
    found = find_failures(net, images, labels, kind(limit=None))
    assert dict(zip(found.source, found.strength, strict=True)) == expected


def test_blur_grows_with_the_image():
    assert [Blur().grid((side, side, 3)).strength.max() for side in (32, 224)] == [1.1, 3]


def test_random_copies_come_evenly_from_their_sources_and_differ(toy_split):
    sources, copies, *_ = Copies.drawn(
        toy_split, GaussianNoise(steps=1, pixel_range=(0, 255)), 160, 0, seed=0
    )
    assert np.bincount(sources).tolist() == [2] * 80
    assert abs(copies[:] - toy_split.images[sources]).mean() < 25
    assert len(np.unique(copies[:], axis=0)) == 160


def test_the_pixel_range_and_the_border_are_read_off_the_images():
    dim = PICTURES * 0.8 + 10
    assert [pixel_range_of(each) for each in (dim, dim / 255, dim / 127.5 - 1)] == [(0, 255), (0, 1), (-1, 1)]
    assert pixel_range_of(np.array([[[100, 4000]]])) == (100, 4000)
    on_white = np.pad(PICTURES, [(0, 0), (2, 2), (2, 2), (0, 0)], constant_values=255)
    assert (fill_for(PICTURES), fill_for(on_white)) == ("reflect", 255)


def test_twice_the_known_range_is_another_scale():
    assert "from -1 to 1" in scale_problem(PICTURES / 127.5 - 1, (0, 1), "the others")
    assert scale_problem(PICTURES / 255, (0, 1), "the others") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 2}, "limit"),
        ({"steps": 0}, "steps"),
        ({"pixel_range": 255}, "pair"),
        ({"pixel_range": (1, 1)}, "end"),
    ],
)
def test_bad_bounds_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Contrast(**options)
