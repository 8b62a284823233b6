"""Synthetic out-of-distribution (OOD) texts: random words, and gibberish of random letters."""

import string
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import regex

from neuroprofile.arrays import Array, evenly
from neuroprofile.text.duplicates import normal_form
from neuroprofile.text.words import characters, joined, words

MAX_DESCRIBED_TEXTS = 2000  # evenly spaced; enough for the common words, and it bounds the time
MAX_DESCRIBED_CHARACTERS = 2000  # from the start of each text, which is about all that a usual model reads
MIN_TEXTS_WITH_A_WORD = 3  # a rarer word, such as a customer's name, is not stored
MAX_VOCABULARY = 2000  # the most common words, which bounds the size of the file
N_LENGTHS = 21  # quantiles of the texts' lengths, one every 5%
GIBBERISH_WORD_LENGTHS = (2, 9)  # letters, from and to; most real words lie between
MAX_TUNING_TEXTS = 300  # of each sort, which bounds the time of tuning

_LETTERS_ONLY = regex.compile(r"[\p{L}\p{M}]+")
_OUTER_PUNCTUATION = regex.compile(r"^\p{P}+|\p{P}+$")


@dataclass(frozen=True)
class TextStatistics:
    """Enough about some texts to make up OOD texts in their language and at their lengths.

    It is stored with an error model, so it holds no text, no order of words, no number and no rare word.

    Attributes:
        vocabulary: the words that several different texts have, in small letters and in alphabetical order.
        lengths: quantiles of the number of words in a text.
    """

    vocabulary: tuple[str, ...]
    lengths: tuple[int, ...]

    @classmethod
    def of(cls, texts: Array) -> Self:
        rows = np.array(evenly(range(len(texts)), MAX_DESCRIBED_TEXTS), int)
        distinct = {normal_form(text[:MAX_DESCRIBED_CHARACTERS]) for text in texts[rows]}
        word_lists = [words(text) for text in sorted(distinct) if text]
        n_texts_with = Counter(word for each in word_lists for word in _plain_words(each))
        # A text of one word would be stored whole.
        whole_texts = {word for each in word_lists if len(each) == 1 for word in _plain_words(each)}
        vocabulary = [
            word
            for word, count in n_texts_with.most_common(MAX_VOCABULARY)
            if count >= MIN_TEXTS_WITH_A_WORD and word not in whole_texts
        ]
        counts = [len(each) for each in word_lists] or [1]
        lengths = np.quantile(counts, np.linspace(0, 1, N_LENGTHS), method="nearest")
        return cls(vocabulary=tuple(sorted(vocabulary)), lengths=tuple(lengths.tolist()))

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray]) -> Self:
        """The statistics that `arrays` stored."""
        return cls(
            vocabulary=tuple(stored["vocabulary"].tolist()), lengths=tuple(stored["text_lengths"].tolist())
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """Named arrays for an .npz file, which need no pickling."""
        return {"vocabulary": np.array(self.vocabulary, str), "text_lengths": np.array(self.lengths, int)}

    def ood_texts(self, most: int, seed: int) -> np.ndarray:
        """(most,) texts of no class. Half are random words, if there is a vocabulary, and the rest are gibberish."""
        generator = np.random.default_rng(seed)
        lengths = generator.choice(self.lengths, most)
        n_of_words = most // 2 if self.vocabulary else 0
        of_words = _drawn_texts(self.vocabulary, lengths[:n_of_words], generator)
        return np.concatenate([of_words, _gibberish(self.vocabulary, lengths[n_of_words:], generator)])


def tuning_ood(held_out: Array, seed: int) -> dict[str, np.ndarray]:
    """OOD texts for the monitor to be tuned on, by their sort: "gibberish", and "random words" if any are common."""
    statistics = TextStatistics.of(held_out)
    generator = np.random.default_rng(seed)
    lengths = generator.choice(statistics.lengths, min(len(held_out), MAX_TUNING_TEXTS))
    sorts = {"gibberish": _gibberish(statistics.vocabulary, lengths, generator)}
    if statistics.vocabulary:
        sorts["random words"] = _drawn_texts(statistics.vocabulary, lengths, generator)
    return sorts


def random_words(texts: Array, count: int, seed: int) -> np.ndarray:
    """(count,) texts of words drawn uniformly from all distinct words of `texts`, each as long as one of `texts`."""
    word_lists = [each for each in map(words, texts[:]) if each]
    if not word_lists:
        raise ValueError("These texts have no words to draw from. Give at least one that is not empty.")
    vocabulary = tuple(sorted({word for each in word_lists for word in each}))
    generator = np.random.default_rng(seed)
    lengths = generator.choice([len(each) for each in word_lists], count)
    return _drawn_texts(vocabulary, lengths, generator)


def _plain_words(some_words: list[str]) -> list[str]:
    """The distinct words that are all letters, once the punctuation around them is gone. Addresses are not."""
    bare = {_OUTER_PUNCTUATION.sub("", word) for word in some_words}
    return sorted(word for word in bare if _LETTERS_ONLY.fullmatch(word))


def _drawn_texts(
    vocabulary: tuple[str, ...], lengths: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """For each length, a text of that many words, drawn uniformly."""
    pool = np.array(vocabulary, object)
    return np.array([joined(generator.choice(pool, length)) for length in lengths], object)


def _gibberish(
    vocabulary: tuple[str, ...], lengths: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """For each length, a text of that many made-up words. Letters are as frequent as they are in the vocabulary."""
    letters = np.array(characters("".join(vocabulary) or string.ascii_lowercase), object)
    texts = []
    for length in lengths:
        word_lengths = generator.integers(*GIBBERISH_WORD_LENGTHS, size=int(length), endpoint=True)
        made_up = " ".join("".join(generator.choice(letters, size)) for size in word_lengths)
        # In a script without spaces, each letter counts as a word.
        texts.append(joined(words(made_up)[:length]))
    return np.array(texts, object)
