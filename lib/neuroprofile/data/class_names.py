"""Files of class names, in the forms in which they ship with models."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from neuroprofile.data.labels import counts_up
from neuroprofile.data.streams import read_text

# A class's number and then its name, as in "0: tench" or "1. goldfish".
_NUMBERED_LINE = re.compile(r"(\d+)(?:\.?[\s:,;])+(.+)")


def read_names(path: Path) -> Any:
    """The list or dict in a file of class names.

    The file has JSON, a Python literal, or one name to a line. If the lines are numbered from 0 or 1, the result
    is a dict from each number, as text, to its name.
    """
    text = read_text(path).strip()
    if text.startswith(("{", "[")):
        parse = json.loads if '"' in text[:20] else ast.literal_eval
        with suppress(ValueError, SyntaxError):
            return parse(text)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    matches = filter(None, map(_NUMBERED_LINE.fullmatch, lines))
    by_number = {match[1]: match[2].strip('"') for match in matches}
    is_numbered = len(by_number) == len(lines) and counts_up(sorted(map(int, by_number)))
    return by_number if is_numbered else lines
