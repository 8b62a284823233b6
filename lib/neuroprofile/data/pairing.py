"""Finding the labels that belong to some images by name: x_train and y_train, *images* and *labels*."""

import re
from collections.abc import Iterable
from pathlib import Path

LABEL_WORDS = ("labels", "label", "y", "targets", "target", "classes")

_SPLIT = "train|test|valid|val"
_IMAGE_WORD = re.compile(
    rf"images?|imgs?|pixels|features|inputs|data|(?<![a-z])x(?![a-z])|^x(?={_SPLIT})|(?<=train)x|(?<=test)x"
)


def names_images(name: str) -> bool:
    return _IMAGE_WORD.search(name.lower()) is not None


def labels_among(images_name: str, names: Iterable[str]) -> str | None:
    name, by_key = images_name.lower(), {_key(other): other for other in sorted(names)}
    partners = (
        _key(name[: found.start()] + word + name[found.end() :])
        for found in _IMAGE_WORD.finditer(name)
        for word in LABEL_WORDS
    )
    return next((by_key[partner] for partner in partners if partner in by_key), None)


def labels_beside(path: Path) -> Path | None:
    name = labels_among(path.name, (other.name for other in path.parent.iterdir() if other.is_file()))
    return None if name is None else path.with_name(name)


def _key(name: str) -> str:
    """Mirrors spell one file in several ways, and an IDX file's name counts its axes."""
    return re.sub(r"\.gz$|(?<=idx)\d|[-_. ]", "", name.lower())
