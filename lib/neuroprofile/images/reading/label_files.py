"""Finding the labels that belong to an array of images, by name: y_test.npy for x_test.npy."""

import re
from collections.abc import Iterable
from pathlib import Path

IMAGES_WORD = re.compile(r"images?|imgs?|data|features|inputs|(?<![a-z0-9])x(?=train|test|val|[^a-z]|$)")


def labels_beside(path: Path) -> Path | None:
    """The file with the labels of this file's images, if its folder has one."""
    name = labels_among(path.name, (other.name for other in path.parent.iterdir() if other.is_file()))
    return path.with_name(name) if name else None


def labels_among(images_name: str, names: Iterable[str]) -> str | None:
    """The name that has a word such as `labels` or `y` where `images_name` has one such as `images` or `x`."""
    name, by_key = images_name.lower(), {_key(other): other for other in sorted(names)}
    words = "labels", "y", "label", "targets", "target", "classes"
    spans = (found.span() for found in IMAGES_WORD.finditer(name))
    partners = [_key(name[:start] + word + name[end:]) for start, end in spans for word in words]
    return next((by_key[partner] for partner in partners if partner in by_key), None)


def _key(name: str) -> str:
    # Mirrors punctuate one name in several ways, and an IDX file's name counts its axes.
    return re.sub(r"\.gz$|(?<=idx)\d|[-_. ]", "", name.lower())
