"""The file data/design.json of audits up to release 0.2.0, converted to its current form."""

from typing import Any

# Those audits recorded a failed input check only as a warning. These words tell which check it was.
CHECK_BY_WORDS = {
    "fits this model better": "preprocessing",
    "sigmoid": "sigmoids",
    "16-bit pictures in": "pixels",
    "of the test set has pixels": "pixels",
}


def design_to_current(design: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    """An audit's stored design, with the keys that it may lack. `warnings` are those of its audit.json."""
    failed_checks = [
        [check, warning]
        for warning in warnings
        for words, check in CHECK_BY_WORDS.items()
        if words in warning
    ]
    return {"effects": {}, "failed_checks": failed_checks} | design
