import time

import numpy as np
import pytest

from neuroprofile.text.appearance import marked_edit, traits


def without(pieces, left_out):
    return "".join(text for kind, text in pieces if kind != left_out)


def test_length_counts_words_or_the_characters_of_a_script_without_spaces():
    texts = np.array(["It's a  fine\nfilm.", "", "这部电影 ok", "ดีมาก", "👨\u200d👩\u200d👧"], object)
    assert traits(texts).to_dict("list") == {"length": [4, 0, 5, 4, 1]}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (None, "<b> x", [("same", "<b> x")]),
        (None, "", []),
        (
            "a fine film",
            "a fnie film",
            [("same", "a "), ("removed", "fine"), ("added", "fnie"), ("same", " film")],
        ),
        ("fine", "So. fine Yes.", [("added", "So. "), ("same", "fine"), ("added", " Yes.")]),
        ("a b", "a\nb", [("same", "a"), ("removed", " "), ("added", "\n"), ("same", "b")]),
        ("很好看", "很看", [("same", "很"), ("removed", "好"), ("same", "看")]),
    ],
)
def test_an_edit_is_marked_by_word(before, after, expected):
    assert marked_edit(before, after) == expected


def test_the_pieces_give_back_both_texts_or_fit_the_limit():
    generator = np.random.default_rng(0)
    parts = np.array(["a", "b", "cd", " ", " ", "\n", "好", "\u0301", "👍🏽"], object)
    for _ in range(300):
        before, after = ("".join(generator.choice(parts, generator.integers(20))) for _ in range(2))
        pieces = marked_edit(before, after)
        assert (without(pieces, "added"), without(pieces, "removed")) == (before, after)
        assert len(without(marked_edit(before, after, 10), None)) <= 10


def test_long_unchanged_stretches_become_an_ellipsis():
    before = " ".join(map(str, range(1000)))
    assert marked_edit(before, before.replace(" 500 ", " x ") + " end") == [
        ("same", "… 494 495 496 497 498 499 "),
        ("removed", "500"),
        ("added", "x"),
        ("same", " 501 502 503 504 505 … 994 995 996 997 998 999"),
        ("added", " end"),
    ]
    assert marked_edit(None, "👍🏽" * 9, most_characters=6) == [("same", "👍🏽👍🏽…")]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a " * 50_000, "a a a b " * 12_500),
        ("a" * 100_000, "a" * 99_999 + "b"),
        ("a " * 50_000, "b " * 50_000),
    ],
    ids=["periodic", "one word", "all different"],
)
def test_a_long_text_is_marked_quickly(before, after):
    start = time.process_time()
    pieces = marked_edit(before, after)
    assert time.process_time() - start < 3
    assert len(without(pieces, None)) <= 400
    assert "b" in without(pieces, "same")
