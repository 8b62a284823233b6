import numpy as np
import pytest

from neuroprofile.data.dataset import Split
from neuroprofile.text.duplicates import find_duplicates


def split(texts):
    return Split(images=np.array(texts, object), labels=np.arange(len(texts)), rows=np.arange(len(texts)))


def test_duplicates_are_matched_with_the_first_equal_text():
    train = split(["other", "Café au lait", "other"])
    test = split(["new", " CAFE\u0301\u00a0au\n lait", "new", "other", "NEW", "last"])
    found = find_duplicates(test, train)
    assert found.pairs.to_numpy().tolist() == [
        [1, 1, "train", 1, 1, False],
        [2, 2, "test", 0, 0, True],
        [3, 3, "train", 0, 0, True],
        [4, 4, "test", 0, 0, False],
    ]
    assert found.is_kept.tolist() == [True, False, False, False, False, True]


@pytest.mark.parametrize(
    "pair",
    [
        ("10²", "102"),
        ("in Maßen", "in Massen"),
        ("now here", "nowhere"),
        ("good.", "good?"),
        ("si", "sí"),
        ("👍", "👎"),
        ("a", "a\0"),
        ("a" * 5000 + "b", "a" * 5000 + "c"),
    ],
    ids=lambda pair: pair[0][:10],
)
def test_different_texts_are_never_merged(pair):
    assert find_duplicates(split(pair), None).is_kept.all()
