"""Corruptions of English sentences that are none of the default transformations, so no error model has seen them.

The error model for texts was designed with `FOR_DESIGN`. Figures are reported with `FOR_REPORT` only.
"""

import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np

WordEdit = Callable[[str, np.random.Generator], str]

SHARE_OF_WORDS = 0.3  # the middle one of the default strengths of typos
_WORD = re.compile(r"[A-Za-z]{3,} ?")  # with its space, so that an edit can remove that
_LOOK_ALIKES = dict(
    zip("aceiopsxy", "\u0430\u0441\u0435\u0456\u043e\u0440\u0455\u0445\u0443", strict=True)
)  # Cyrillic
_LEETSPEAK = {"a": "4", "e": "3", "i": "1", "o": "0", "s": "5", "t": "7"}
_MISREAD = {"m": "rn", "rn": "m", "d": "cl", "l": "1", "i": "l", "e": "c", "h": "b", "u": "v", "w": "vv"}
_BY_EAR = {"ph": "f", "c": "k", "s": "z", "ee": "ea", "ou": "u", "y": "ie", "th": "d", "er": "a", "i": "y"}


def corrupted(texts: Iterable[str], edit: WordEdit, seed: int) -> list[str]:
    """The texts, in which each word of three letters or more gets the edit with the chance `SHARE_OF_WORDS`."""
    generator = np.random.default_rng(seed)

    def perhaps_edited(word: re.Match[str]) -> str:
        return edit(word[0], generator) if generator.random() < SHARE_OF_WORDS else word[0]

    return [_WORD.sub(perhaps_edited, text) for text in texts]


def substitution(table: Mapping[str, str]) -> WordEdit:
    """The edit that replaces one occurrence of one of the table's keys."""

    def edit(word: str, generator: np.random.Generator) -> str:
        matches = list(re.finditer("|".join(table), word))
        if not matches:
            return word
        match = matches[generator.integers(len(matches))]
        return word[: match.start()] + table[match[0]] + word[match.end() :]

    return edit


def repeated_letter(word: str, generator: np.random.Generator) -> str:
    position = generator.integers(len(word.rstrip()))
    return word[:position] + 2 * word[position] + word[position:]


def dropped_vowels(word: str, generator: np.random.Generator) -> str:
    return word[0] + re.sub("[aeiou]", "", word[1:])


def removed_space(word: str, generator: np.random.Generator) -> str:
    return word.rstrip()


def split_word(word: str, generator: np.random.Generator) -> str:
    position = generator.integers(1, len(word.rstrip()))
    return f"{word[:position]} {word[position:]}"


def stray_symbol(word: str, generator: np.random.Generator) -> str:
    position = generator.integers(1, len(word.rstrip()))
    return word[:position] + generator.choice(list("*_#@")) + word[position + 1 :]


def stray_letter(word: str, generator: np.random.Generator) -> str:
    position = generator.integers(1, len(word.rstrip()))
    return word[:position] + generator.choice(list("abcdefghijklmnopqrstuvwxyz")) + word[position:]


FOR_DESIGN: dict[str, WordEdit] = {
    "spelling by ear": substitution(_BY_EAR),
    "split words": split_word,
    "stray symbols": stray_symbol,
    "stray letters": stray_letter,
}
FOR_REPORT: dict[str, WordEdit] = {
    "homoglyphs": substitution(_LOOK_ALIKES),
    "leetspeak": substitution(_LEETSPEAK),
    "OCR confusions": substitution(_MISREAD),
    "repeated letters": repeated_letter,
    "dropped vowels": dropped_vowels,
    "removed spaces": removed_space,
}
