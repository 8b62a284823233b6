"""Finding the labels that belong to an array of inputs, by name: y_test.npy for x_test.npy."""

import re
from collections.abc import Iterable
from pathlib import Path

# The word in a name that says "inputs". An x counts only by itself or before the name of a split, as in xtest.
INPUTS_WORD = re.compile(r"images?|imgs?|data|features|inputs|(?<![a-z0-9])x(?=train|test|val|[^a-z]|$)")
# What stands in its place in the name of the labels, the likeliest first.
_LABELS_WORDS = ("labels", "y", "label", "targets", "target", "classes")


def labels_beside(path: Path) -> Path | None:
    """The file with the labels of this file's inputs, if its folder has one."""
    name = labels_among(path.name, (other.name for other in path.parent.iterdir() if other.is_file()))
    return path.with_name(name) if name else None


def labels_among(inputs_name: str, names: Iterable[str]) -> str | None:
    """The name that has a word such as `labels` or `y` where `inputs_name` has one such as `images` or `x`."""
    by_key = {_key(name): name for name in sorted(names)}
    inputs_name = inputs_name.lower()
    for match in INPUTS_WORD.finditer(inputs_name):
        for word in _LABELS_WORDS:
            key = _key(inputs_name[: match.start()] + word + inputs_name[match.end() :])
            if key in by_key:
                return by_key[key]
    return None


def _key(name: str) -> str:
    """A name without .gz and punctuation, which differ between mirrors, and without an IDX file's number of axes."""
    return re.sub(r"\.gz$|(?<=idx)\d|[-_. ]", "", name.lower())
