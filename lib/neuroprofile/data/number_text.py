"""Numbers as text files spell them."""

import re

# Stricter than float(), which also takes "1_0" and the digits of other scripts.
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)


def parse_number(text: str, *, decimal_comma: bool = False) -> float | None:
    text = text.strip()
    if decimal_comma and not text.endswith(","):
        text = text.replace(",", ".")
    return float(text) if _NUMBER.fullmatch(text) else None
