"""Which column of a table has the texts, and which the labels."""

import pandas as pd

from neuroprofile.data.label_columns import without_predictions
from neuroprofile.data.labels import bare, column_named, label_among
from neuroprofile.data.records import is_identifier
from neuroprofile.display import listed

# The usual headings of a column of texts, as `bare` gives them.
_TEXTS = {
    *(
        "text",
        "texts",
        "sentence",
        "sentences",
        "review",
        "reviews",
        "query",
        "queries",
        "utterance",
        "tweet",
    ),
    *("comment", "message", "content", "body", "document", "question", "prompt", "phrase", "sms"),
    *("reviewtext", "reviewbody", "commenttext", "tweettext", "inputtext", "fulltext"),
}
# Beside one of these, a usual heading may be only half of a pair of texts.
_SECOND_TEXTS = {"answer", "context", "passage", "response", "hypothesis", "textpair", "text2", "sentence2"}
# Headings of labels that are usual only for texts. A general one, such as "label", takes precedence.
_TEXT_LABELS = {"sentiment", "intent", "emotion"}
NAME_THE_COLUMN = "Name it with text_column= (on the command line: --text-column)"


def is_text_heading(heading: str) -> bool:
    return bare(heading) in _TEXTS


def label_heading(headings: list[str], wanted: str | None, origin: object) -> str | None:
    """The heading of the labels: `wanted`, or else a usual one. A `wanted` of "" asks for no labels."""
    if wanted is not None:
        return label_among(headings, wanted, origin)
    for_texts = [heading for heading in headings if bare(heading) in _TEXT_LABELS]
    only_one = for_texts[0] if len(for_texts) == 1 else None
    return label_among(without_predictions(headings), None, origin) or only_one


def text_heading_in(cells: pd.DataFrame, wanted: str | None, label_column: str | None, origin: object) -> str:
    """The heading of the texts: `wanted`, or the only usual one, or that of the only column with words."""
    headings = list(cells)
    if wanted:
        return column_named(wanted, headings, origin)
    label = label_heading(headings, label_column or None, origin)
    others = [heading for heading in headings if heading != label and not is_identifier(heading)]
    with_words = [heading for heading in others if any(map(_has_letters, cells[heading]))]
    usual = [heading for heading in others if is_text_heading(heading)]
    if not usual:
        candidates = with_words
    elif len(usual) == 1 and (usual[0] in with_words or not with_words):
        candidates = usual + [heading for heading in with_words if bare(heading) in _SECOND_TEXTS]
    elif len(usual) == 1:  # "review" may be a review's number
        candidates = usual + with_words
    else:
        candidates = usual
    if not usual and len(candidates) == 1 and _is_category(cells[candidates[0]]):
        candidates = []
    if len(candidates) != 1:
        choices = listed(map(repr, candidates or headings), 20)
        raise ValueError(
            f"It is not clear which column of {origin} has the texts, among {choices}. {NAME_THE_COLUMN}."
        )
    return candidates[0]


def _is_category(column: pd.Series) -> bool:
    """Whether the values recur, as the names of sites or classes do. Most texts occur once."""
    return 2 * column.astype(str).nunique() <= len(column)


def _has_letters(cell: object) -> bool:
    return isinstance(cell, bytes) or (isinstance(cell, str) and any(map(str.isalpha, cell)))
