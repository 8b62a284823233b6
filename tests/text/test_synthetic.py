import numpy as np
import pytest

from neuroprofile.text.synthetic import TextStatistics, random_words, tuning_ood

TEXTS = np.array(
    ["The cat sat, 42", "the dog sat 42", "the (cat) ran 42", "Zebedee sat yes cat", "yes", "yes the end", ""]
    + ["Zebedee sat yes cat"] * 5,
    object,
)


def test_only_common_words_that_are_no_whole_text_are_stored(tmp_path):
    statistics = TextStatistics.of(TEXTS)
    assert statistics.vocabulary == ("cat", "sat", "the")
    assert set(statistics.lengths) == {1, 3, 4}
    np.savez(tmp_path / "stored.npz", **statistics.arrays())
    with np.load(tmp_path / "stored.npz", allow_pickle=False) as stored:
        assert TextStatistics.from_arrays(stored) == statistics


def test_sentences_without_spaces_are_not_stored_as_words():
    statistics = TextStatistics.of(np.array(["我很好", "你很好", "他很好"], object))
    assert statistics.vocabulary == ("好", "很")
    assert all(len(text) == 3 and set(text) <= {"好", "很"} for text in statistics.ood_texts(10, 0))


@pytest.mark.parametrize("texts", [TEXTS, ["one"], ["", " "], ["12 34"]])
def test_ood_texts_are_seeded_and_never_empty(texts):
    statistics = TextStatistics.of(np.array(texts, object))
    made = statistics.ood_texts(21, seed=0)
    assert (made.dtype, made.shape) == (object, (21,))
    assert all(type(text) is str and len(text.split()) in statistics.lengths for text in made)
    assert made.tolist() == statistics.ood_texts(21, seed=0).tolist()
    assert made.tolist() != statistics.ood_texts(21, seed=1).tolist()


def test_the_monitor_gets_each_sort_that_can_be_made():
    sorts = tuning_ood(TEXTS, seed=0)
    assert {name: len(texts) for name, texts in sorts.items()} == {"gibberish": 12, "random words": 12}
    assert set(" ".join(sorts["random words"]).split()) == {"cat", "sat", "the"}
    assert list(tuning_ood(TEXTS[:1], seed=0)) == ["gibberish"]


def test_random_words_have_the_words_and_the_lengths_of_the_texts():
    made = random_words(np.array(["a b", "c d e f G!", ""], object), 50, seed=0)
    assert {len(text.split()) for text in made} == {2, 5}
    assert set(" ".join(made).split()) == {*"abcdef", "G!"}
    with pytest.raises(ValueError, match="no words"):
        random_words(np.array([""], object), 1, seed=0)
