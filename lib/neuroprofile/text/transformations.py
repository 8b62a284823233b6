"""Transformations of texts that keep the label: slips of typing, letter case, punctuation and neutral phrases.

Each text keeps one random draw through all strengths, so that a stronger transformation contains a milder one.
None of them alters a digit, or splits an emoji or a letter from its accents.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import regex

from neuroprofile.changes.families import Batch, StrengthFamily
from neuroprofile.checks import require_count, require_number
from neuroprofile.text.words import characters

Option = TypeVar("Option")

# A slip in a shorter word too often makes another word, as from "not" to "now" or "no".
MIN_MISSPELT_LETTERS = 4
# A letter with its accents. In the scripts left out, a character is a syllable or a word, which a reader cannot
# restore. One emoji, the sign for information, is a letter to Unicode.
_LETTER = r"(?:(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Yi}\p{Extended_Pictographic}])(?=\p{L})\X)"
# Letters that touch a digit belong to a code or a unit, such as "B12" or "5mg", and are no word.
_WORD_START = rf"(?<!\p{{N}}|\p{{M}}|(?={_LETTER})\p{{L}})"
_WORD = regex.compile(rf"{_WORD_START}{_LETTER}++(?!\p{{N}})")
_LONG_WORD = regex.compile(rf"{_WORD_START}{_LETTER}{{{MIN_MISSPELT_LETTERS},}}+(?!\p{{N}})")

_KEYBOARD_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
# From a key to those that touch it, in rows and columns. Each row lies a little to the right of the one above.
_TOUCHING_KEYS = ((0, -1), (0, 1), (-1, 0), (-1, 1), (1, -1), (1, 0))

_PUNCTUATION_PLACE = regex.compile(
    r"""
    (?<=[\p{L}\p{M}]) \ ? [,.;:!?\u060c\u061f\u0964] (?=\s|\Z)    # a mark after a word; also Arabic and Indic ones
    | (?<=[\p{L}\p{M}]) [\u3001\u3002\uff01\uff0c\uff1f] (?!\p{M})  # a Chinese or Japanese mark, which has no space
    | (?<=[\p{L}\p{M}]) \ (?=\p{L})                               # the space between two words
    | (?<=[\p{L}\p{M}]) \Z                                        # the end of a text without a final mark
    """,
    regex.VERBOSE,
)
_WORD_SEPARATORS = ("  ", "\n", ", ", " - ", "... ")
_ENDINGS = (".", "...", " .")
_DISPENSABLE_MARKS = ".,;\u060c\u0964\u3001\u3002\uff0c"  # full stops and commas; a question needs its mark

# They state no opinion, make no request and name no topic.
NEUTRAL_PHRASES = (
    "This is my message.",
    "I am writing this down.",
    "Just so you know.",
    "For the record.",
    "That is what I have to say.",
    "These are my own words.",
    "I typed this myself.",
    "For your information.",
    "I thought I would mention it.",
    "Consider this a note.",
)


@dataclass(frozen=True, kw_only=True)
class TextTransformation(StrengthFamily):
    """A random transformation of texts. A result depends on the text, the strength, the seed and the text's row.

    Attributes:
        assumes_english: whether it suits only English texts.
    """

    seed: int = 0
    assumes_english: ClassVar[bool] = False
    is_dense = False

    def __post_init__(self) -> None:
        require_count("seed", self.seed, at_least=0)

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        results = [
            self._transformed(text, change.strength, np.random.default_rng([self.seed, row]))
            for text, row in zip(batch.images, batch.rows, strict=True)
        ]
        return np.array(results, object)

    @abstractmethod
    def _transformed(self, text: str, strength: float, generator: np.random.Generator) -> str:
        """One text. What is drawn from `generator` must not depend on the strength."""


@dataclass(frozen=True, kw_only=True)
class LocalEdits(TextTransformation):
    """Edits at random places of a text. The strength is the share of the places that are edited, rounded up.

    Args:
        limit: the greatest strength. Each transformation has a default.
        steps: the number of strengths, which are evenly spaced.
        seed: chooses the places and the edits.
    """

    limit: float | None = None
    steps: int = 5
    default_limit: ClassVar[float] = 0.5
    place: ClassVar[regex.Pattern]  # matches each place that may be edited

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("steps", self.steps)
        if self.limit is not None:
            require_number("limit", self.limit, above=0, at_most=1)

    def strengths_for(self, shape: tuple[int, ...]) -> np.ndarray:
        limit = self.limit or self.default_limit
        return (limit * np.arange(1, self.steps + 1) / self.steps).round(10)

    def _transformed(self, text: str, strength: float, generator: np.random.Generator) -> str:
        spans = [match.span() for match in self.place.finditer(text)]
        n_edits = math.ceil(round(strength * len(spans), 10))  # or 0.14 * 50 would be rounded up to 8
        order = generator.permutation(len(spans)).tolist()
        draws = generator.random(len(spans)).tolist()

        replacements: dict[tuple[int, int], str] = {}
        for number, draw in zip(order, draws, strict=True):
            if len(replacements) >= n_edits:
                break
            start, end = spans[number]
            edited = self._edited(text[start:end], draw)
            if edited != text[start:end]:
                replacements[start, end] = edited
        return _with_replacements(text, replacements)

    @abstractmethod
    def _edited(self, piece: str, draw: float) -> str:
        """The text of one place after the edit that `draw`, from 0 to 1, picks. As it was, if none is possible."""


class Misspelling(LocalEdits):
    """One slip in each of some words. Only words of four letters or more get one, and never in their first letter."""

    unit = "misspelt words (share)"
    wording = "{percent:.3g}% of the longer words"
    place = _LONG_WORD


class Typos(Misspelling):
    """Replaces a letter with its neighbour on an English (QWERTY) keyboard. Letters outside a to z stay.

    Only words of four letters or more get a typo, one each, and never in their first letter.

    Args:
        limit: the greatest share of those words that get a typo, by default 0.5.
        steps: the number of strengths, which are evenly spaced.
        seed: chooses the words and the typos.

    Example:
        >>> Typos(limit=0.3, steps=3).grid(()).strength.tolist()
        [0.1, 0.2, 0.3]
    """

    assumes_english = True

    def _edited(self, piece: str, draw: float) -> str:
        letters = characters(piece)
        slips = [
            (position, neighbour)
            for position in range(1, len(letters))
            for neighbour in _NEIGHBOURS.get(letters[position], "")
        ]
        if not slips:
            return piece
        position, neighbour = _picked(slips, draw)
        letters[position] = neighbour
        return "".join(letters)


class SwappedLetters(Misspelling):
    """Swaps two adjacent letters, in any alphabet. Chinese, Japanese and Korean characters stay.

    The arguments, and the words that may be edited, are those of `Typos`.

    Example:
        >>> SwappedLetters(steps=2, seed=1).grid(()).strength.tolist()
        [0.25, 0.5]
    """

    def _edited(self, piece: str, draw: float) -> str:
        letters = characters(piece)
        positions = [first for first in range(1, len(letters) - 1) if letters[first] != letters[first + 1]]
        if not positions:
            return piece
        first = _picked(positions, draw)
        letters[first], letters[first + 1] = letters[first + 1], letters[first]
        return "".join(letters)


class DroppedLetters(Misspelling):
    """Leaves out a letter, in any alphabet. Chinese, Japanese and Korean characters stay.

    The arguments, and the words that may be edited, are those of `Typos`.

    Example:
        >>> DroppedLetters(limit=0.2, steps=2).grid(()).strength.tolist()
        [0.1, 0.2]
    """

    def _edited(self, piece: str, draw: float) -> str:
        letters = characters(piece)
        del letters[_picked(list(range(1, len(letters))), draw)]
        return "".join(letters)


class LetterCase(LocalEdits):
    """Writes words in capitals, in small letters or with a capital first, in any script that has letter case.

    Args:
        limit: the greatest share of the words whose case changes, by default all.
        steps: the number of strengths, which are evenly spaced.
        seed: chooses the words and their case.

    Example:
        >>> LetterCase().grid(()).strength.tolist()
        [0.2, 0.4, 0.6, 0.8, 1.0]
    """

    unit = "words in another case (share)"
    wording = "{percent:.3g}% of the words"
    default_limit = 1.0
    place = _WORD

    def _edited(self, piece: str, draw: float) -> str:
        others = [form for form in (piece.upper(), piece.lower(), piece.capitalize()) if form != piece]
        return _picked(others, draw) if others else piece


class Punctuation(LocalEdits):
    """Alters punctuation and spacing. It never joins two words, and leaves the marks in and after numbers alone.

    A mark after a word is doubled, gains or loses the space before it, or is dropped if it is a full stop, a comma or
    a semicolon. The space between two words becomes two spaces, a line break, a comma, a dash or three dots. A text
    that ends in a word gains a final mark.

    Args:
        limit: the greatest share of those places that are edited, by default 0.5.
        steps: the number of strengths, which are evenly spaced.
        seed: chooses the places and the edits.

    Example:
        >>> Punctuation(limit=1, steps=4).grid(()).strength.tolist()
        [0.25, 0.5, 0.75, 1.0]
    """

    unit = "edited marks (share)"
    wording = "{percent:.3g}% of the marks and spaces"
    place = _PUNCTUATION_PLACE

    def _edited(self, piece: str, draw: float) -> str:
        if not piece:
            return _picked(list(_ENDINGS), draw)
        if piece == " ":
            return _picked(list(_WORD_SEPARATORS), draw)
        mark = piece[-1]
        respaced = f" {mark}" if piece == mark else mark
        options = [piece + mark, respaced]
        if mark in _DISPENSABLE_MARKS:
            options.append("" if mark.isascii() else " ")  # no space follows a Chinese mark
        return _picked(options, draw)


@dataclass(frozen=True, kw_only=True)
class NeutralPhrases(TextTransformation):
    """Adds phrases that say nothing about the label, each before or after the text. An empty text stays empty.

    Args:
        limit: the greatest number of phrases. Each number from 1 to this is a strength.
        phrases: those to draw from. The default ones are English, so give your own for another language.
        seed: chooses the phrases and their sides.

    Example:
        >>> NeutralPhrases(limit=2, phrases=["Nur zur Info.", "So viel dazu."]).grid(()).strength.tolist()
        [1.0, 2.0]
    """

    limit: int = 5
    phrases: tuple[str, ...] = NEUTRAL_PHRASES

    unit = "added phrases"
    wording = "{strength:.0f} added phrases"
    assumes_english = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("limit", self.limit)
        is_list = isinstance(self.phrases, list | tuple)
        if not is_list or not all(isinstance(phrase, str) and phrase.strip() for phrase in self.phrases):
            raise ValueError(f"phrases must be a list of texts that are not empty, not {self.phrases!r}.")
        if self.limit > len(self.phrases):
            raise ValueError(
                f"limit is {self.limit}, but no phrase is added twice. "
                f"Give more phrases, or a limit of at most {len(self.phrases)}."
            )
        # A tuple, so that equal options have an equal repr. The class is frozen, hence `vars`.
        vars(self).update(phrases=tuple(self.phrases))

    def strengths_for(self, shape: tuple[int, ...]) -> range:
        return range(1, self.limit + 1)

    def in_words(self, change: Any) -> str:
        return "1 added phrase" if change.strength == 1 else super().in_words(change)

    def _transformed(self, text: str, strength: float, generator: np.random.Generator) -> str:
        if not text.strip():
            return text
        order = generator.permutation(len(self.phrases))
        goes_first = generator.random(len(self.phrases)) < 0.5
        for number in order[: int(strength)]:
            phrase = self.phrases[number]
            text = f"{phrase} {text}" if goes_first[number] else f"{text} {phrase}"
        return text


def _picked(options: list[Option], draw: float) -> Option:
    """The option that a uniform draw from 0 to 1 stands for."""
    return options[int(draw * len(options))]


def _with_replacements(text: str, replacements: dict[tuple[int, int], str]) -> str:
    """The text with a new piece for each (start, end). These spans must not overlap."""
    pieces = []
    position = 0
    for (start, end), replacement in sorted(replacements.items()):
        pieces += [text[position:start], replacement]
        position = end
    return "".join(pieces) + text[position:]


def _keyboard_neighbours() -> dict[str, str]:
    """For each small and capital letter, the letters whose keys touch its key, in the same case."""
    keys = {
        (row, column): letter
        for row, letters in enumerate(_KEYBOARD_ROWS)
        for column, letter in enumerate(letters)
    }
    neighbours = {}
    for (row, column), letter in keys.items():
        touching = "".join(keys.get((row + down, column + right), "") for down, right in _TOUCHING_KEYS)
        neighbours[letter] = touching
        neighbours[letter.upper()] = touching.upper()
    return neighbours


_NEIGHBOURS = _keyboard_neighbours()

DEFAULT_FAMILIES: dict[str, TextTransformation] = {
    "typos": Typos(),
    "swaps": SwappedLetters(),
    "drops": DroppedLetters(),
    "case": LetterCase(),
    "punctuation": Punctuation(),
    "phrases": NeutralPhrases(),
}
