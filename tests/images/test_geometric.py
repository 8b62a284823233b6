import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from neuroprofile import Rotation, transform
from neuroprofile.changes.copies import TransformedInputs
from neuroprofile.data.dataset import Split


def test_a_quarter_turn_is_counter_clockwise_about_the_centre():
    assert transform([[[1, 2], [3, 4]]], rotate=90).tolist() == [[[2, 4], [1, 3]]]


def test_a_turned_white_block_stays_in_range():
    turned = transform(np.full((2, 28, 28, 1), 255, np.uint8), rotate=30)
    assert (turned.dtype, turned.min(), turned.max()) == (np.float32, 0, 255)


def test_a_small_shift_fades_the_edge_and_fill_sets_what_comes_in():
    assert transform([[[1, 1, 1]]], shift=(0.01, 0))[0, 0] == pytest.approx([0.99, 1, 1])
    assert transform([[[1], [2], [3]]], shift=(0, 1), fill=-1)[0, :, 0].tolist() == [-1, 1, 2]


def test_a_reflecting_border_mirrors_the_image_however_far_it_moves():
    row = [[[1, 2, 3]]]
    assert [transform(row, shift=(x, 0), fill="reflect")[0, 0].tolist() for x in (2, -7)] == [
        [2, 1, 1],
        [2, 3, 3],
    ]
    with pytest.raises(ValueError, match='a number or "reflect"'):
        transform(row, fill="mirror")


def test_scaling_comes_before_rotation_and_the_shift_last():
    image = np.zeros((1, 9, 9))
    image[0, 4, 5] = (
        1  # one to the right of the centre; then two to the right; then two above; then moved right
    )
    moved = transform(image, scale=(2, 1), rotate=90, shift=(1, 0))[0]
    assert np.unravel_index(moved.argmax(), moved.shape) == (2, 5)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 9), st.integers(2, 9), st.sampled_from([1, 3])),
    angle=st.floats(-360, 360),
    shift=st.tuples(st.floats(-3, 3), st.floats(-3, 3)),
)
def test_each_image_and_channel_equals_scipy(shape, angle, shift):
    images = np.random.default_rng(0).random(shape)
    for fill, mode in ((0, "grid-constant"), ("reflect", "reflect")):
        turned = ndimage.rotate(images, angle, axes=(2, 1), reshape=False, order=1, mode=mode)
        assert transform(images, rotate=angle, fill=fill) == pytest.approx(turned, abs=1e-5)
        moved = ndimage.shift(images, (0, shift[1], shift[0], 0), order=1, mode=mode)
        assert transform(images, shift=shift, fill=fill) == pytest.approx(moved, abs=1e-5)


def test_a_large_image_needs_no_dense_matrix():
    image = np.random.default_rng(0).random((1, 700, 700), np.float32)  # dense, it would take 900 GB
    assert np.array_equal(transform(image, rotate=90), np.rot90(image, axes=(1, 2)))


def test_each_image_can_have_its_own_change():
    images = np.random.default_rng(0).random((3, 5, 5, 1), np.float32)
    origin = Split(images, np.zeros(3, int), np.arange(3))
    changed = TransformedInputs(origin, Rotation(), pd.DataFrame({"rotate": [90, 0, 90]}), 0)
    assert np.array_equal(changed[:], [np.rot90(images[0]), images[1], np.rot90(images[2])])
    assert np.array_equal(changed[1:], changed[:][1:])


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.zeros((4, 4)), {}, r"image\[None\]"),
        (np.zeros((1, 4, 4)), {"scale": (0, 1)}, "scale must be"),
        (np.zeros((1, 4, 4)), {"shift": 2}, "pair"),
        (np.zeros((1, 4, 4)), {"rotate": np.nan}, "rotate must be"),
        (np.full((1, 4, 4), np.nan), {}, "row 0"),
    ],
)
def test_bad_input_names_its_cause(images, options, message):
    with pytest.raises(ValueError, match=message):
        transform(images, **options)
