import numpy as np
import pytest

from neuroprofile.arrays import Rows, as_images, batches, for_each_batch, require_finite, usable_cores


def test_rows_behave_as_the_copy_would():
    array, chosen = np.arange(24).reshape(4, 3, 2), np.array([3, 0, 3])
    rows = Rows(array, chosen)
    assert (len(rows), rows.shape, rows.ndim, rows.dtype) == (3, (3, 3, 2), 3, array.dtype)
    assert np.array_equal(rows[1:], array[chosen][1:])
    assert np.array_equal(np.asarray(rows), array[chosen])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((5, 2, 2), [(0, 2), (2, 4), (4, 5)]), ((2, 100), [(0, 1), (1, 2)]), ((0, 4), []), ((3, 0), [(0, 3)])],
)
def test_batches_cover_each_row_once(shape, expected):
    assert [(part.start, part.stop) for part in batches(shape, values=9)] == expected


def test_threads_visit_each_row_once():
    visits = np.zeros(101, int)

    def visit(part):
        visits[part] += 1

    for_each_batch(visits.shape, visit, values=10)
    assert (visits == 1).all()


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        for_each_batch((30,), lambda part: 1 / (part.start - 20), values=10)


def test_the_first_broken_row_is_counted_from_the_whole_array():
    with pytest.raises(ValueError, match="Images hold NaN or infinity, first in row 101"):
        require_finite(np.array([[0, 1], [2, np.inf], [np.nan, 0]]), "Images", first_row=100)


@pytest.mark.parametrize("shape", [(28, 28), (2, 0, 28, 1), (2, 3, 4, 5, 6)])
def test_what_is_no_batch_of_images_is_refused(shape):
    with pytest.raises(ValueError, match="Images need the shape"):
        as_images(np.zeros(shape))


def test_omp_num_threads_sets_the_cores_if_it_is_a_count(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    available = usable_cores()
    for value, expected in (("37", 37), ("0", available), ("4,2", available)):
        monkeypatch.setenv("OMP_NUM_THREADS", value)
        assert usable_cores() == expected
