"""What counts as a word of a text, also in scripts that are written without spaces."""

from collections.abc import Iterable

import regex

# Chinese, Japanese, and the scripts of South-East Asia (SA in Unicode's line breaking algorithm).
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}]"
MAX_WORD_LENGTH = 40  # characters; a longer run, such as an encoded file, counts as several words

# \X is one character as a reader sees it: a letter with its accents, or a whole emoji.
WORD = regex.compile(rf"(?={_UNSPACED})\X|(?:(?!\s|{_UNSPACED})\X){{1,{MAX_WORD_LENGTH}}}")
_CHARACTER = regex.compile(r"\X")
_NEEDLESS_SPACE = regex.compile(rf"(?<={_UNSPACED}) (?={_UNSPACED})")


def characters(text: str) -> list[str]:
    """The characters as a reader sees them (Unicode's grapheme clusters)."""
    return _CHARACTER.findall(text)


def words(text: str) -> list[str]:
    """The runs between spaces. In a script without spaces, each character counts as a word."""
    return WORD.findall(text)


def joined(some_words: Iterable[str]) -> str:
    """A text of these words, with spaces between them where their script has spaces."""
    return _NEEDLESS_SPACE.sub("", " ".join(some_words))
