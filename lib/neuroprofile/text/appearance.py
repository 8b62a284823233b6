"""How texts look to a person: the traits that describe a weak spot, and an edit as an audit's page marks it."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby, pairwise
from operator import itemgetter

import pandas as pd

from neuroprofile.arrays import Array, batches
from neuroprofile.text.duplicates import TEXTS_AT_ONCE
from neuroprofile.text.words import WORD, characters, words

SAME = "same"
REMOVED = "removed"
ADDED = "added"
ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
CONTEXT_WORDS = 6  # kept on each side of an edit in a long text; about a clause
WINDOW_WORDS = 100  # compared at once, since difflib's time grows at least with the square of the length

Piece = tuple[str, str]  # SAME, REMOVED or ADDED, and the text


def traits(texts: Array) -> pd.DataFrame:
    """A row for each text, with its length in words. In a script without spaces, each character counts as a word."""
    lengths = [len(words(text)) for rows in batches(texts.shape, TEXTS_AT_ONCE) for text in texts[rows]]
    return pd.DataFrame({"length": lengths}, dtype=float)


def marked_edit(before: str | None, after: str, most_characters: int = 400) -> list[Piece]:
    """The text `before`, with the words that differ in `after` marked, as pieces ("same", "removed" or "added", text).

    The pieces hold at most `most_characters` in all. If they would hold more, long unchanged stretches are cut to an
    ellipsis, and then the end is. An ellipsis is part of a "same" piece. Without `before`, nothing is marked.

    Example:
        >>> from neuroprofile.text.appearance import marked_edit
        >>> marked_edit("a fine film", "a fnie film")
        [('same', 'a '), ('removed', 'fine'), ('added', 'fnie'), ('same', ' film')]
    """
    if before is None or before == after:
        return _merged(_cut_to([(SAME, after)], most_characters))

    pieces = []
    n_marked = 0
    for old, new in _aligned(_words_with_spaces(before), _words_with_spaces(after)):
        for kind, text in _compared(old, new):
            pieces.append((kind, text))
            n_marked += 0 if kind == SAME else len(text)
        if n_marked > most_characters:
            break  # no more could be shown

    pieces = _merged(pieces)
    if _length(pieces) > most_characters:
        last = len(pieces) - 1
        pieces = [
            (
                kind,
                _context(text, follows_edit=number > 0, precedes_edit=number < last)
                if kind == SAME
                else text,
            )
            for number, (kind, text) in enumerate(pieces)
        ]
    return _merged(_cut_to(pieces, most_characters))


def _words_with_spaces(text: str) -> list[str]:
    """The text cut before each word, so that a word keeps the white space that follows it."""
    cuts = sorted({0, len(text), *(match.start() for match in WORD.finditer(text))})
    return [text[start:end] for start, end in pairwise(cuts)]


def _aligned(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    """Corresponding stretches of two texts, in order. Each pair is of one word, or of runs that share no word."""
    old_position = new_position = 0
    while old_position < len(old) or new_position < len(new):
        both_go_on = old_position < len(old) and new_position < len(new)
        if both_go_on and old[old_position].rstrip() == new[new_position].rstrip():
            n_old = n_new = 1
        else:
            n_old, n_new = _first_difference(
                old[old_position : old_position + WINDOW_WORDS],
                new[new_position : new_position + WINDOW_WORDS],
            )
        old_stretch = "".join(old[old_position : old_position + n_old])
        new_stretch = "".join(new[new_position : new_position + n_new])
        yield old_stretch, new_stretch
        old_position += n_old
        new_position += n_new


def _first_difference(old: list[str], new: list[str]) -> tuple[int, int]:
    """How many words of each list come before the first that the two have in common. Their first words differ."""
    matcher = SequenceMatcher(
        a=[word.rstrip() for word in old], b=[word.rstrip() for word in new], autojunk=False
    )
    first_match = matcher.get_matching_blocks()[0]
    return first_match.a, first_match.b


def _compared(old: str, new: str) -> Iterator[Piece]:
    """The pieces for two corresponding stretches. Their words and their final white space are compared apart."""
    old_words = old.rstrip()
    new_words = new.rstrip()
    old_space = old[len(old_words) :]
    new_space = new[len(new_words) :]
    if old_words != new_words and old_space != new_space:
        parts = [(old, new)]
    else:
        parts = [(old_words, new_words), (old_space, new_space)]
    for old_part, new_part in parts:
        if old_part == new_part:
            yield SAME, old_part
        else:
            yield REMOVED, old_part
            yield ADDED, new_part


def _context(text: str, *, follows_edit: bool, precedes_edit: bool) -> str:
    """An unchanged stretch, with an ellipsis for all but the words next to an edit."""
    parts = _words_with_spaces(text)
    head = parts[:CONTEXT_WORDS] if follows_edit else []
    tail = parts[-CONTEXT_WORDS:] if precedes_edit else []
    if len(parts) <= len(head) + len(tail):
        return text
    return "".join([*head, ELLIPSIS, " " if tail else "", *tail])


def _cut_to(pieces: list[Piece], most_characters: int) -> list[Piece]:
    """The start of the pieces, and an ellipsis if they do not all fit. No emoji or accent is split."""
    if _length(pieces) <= most_characters:
        return pieces
    kept = []
    room = most_characters - len(ELLIPSIS)
    for kind, text in pieces:
        if len(text) > room:
            # One more is read, to see whether the last character goes on.
            whole_characters = characters(text[: room + 1])[:-1]
            kept.append((kind, "".join(whole_characters)))
            break
        kept.append((kind, text))
        room -= len(text)
    return [*kept, (SAME, ELLIPSIS)]


def _merged(pieces: list[Piece]) -> list[Piece]:
    """The pieces without the empty ones, and with neighbours of one kind joined."""
    filled = [(kind, text) for kind, text in pieces if text]
    return [(kind, "".join(text for _, text in run)) for kind, run in groupby(filled, itemgetter(0))]


def _length(pieces: list[Piece]) -> int:
    return sum(len(text) for _, text in pieces)
