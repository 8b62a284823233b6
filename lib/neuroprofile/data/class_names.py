"""Files of class names."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.data.labels import as_numbers, counts_up
from neuroprofile.data.streams import read_text


def read_names(path: Path) -> Any:
    """A file of class names: JSON, or one a line. If each line begins with its number, a dict by those."""
    if (text := read_text(path).strip()).startswith(("{", "[")):
        with suppress(ValueError, SyntaxError):
            return json.loads(text) if '"' in text[:20] else ast.literal_eval(text)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = {x[1]: x[2] for line in lines if (x := re.fullmatch(r"(\d+)(?:\.?[\s:,;])+(.+)", line))}
    is_numbered = len(numbered) == len(lines) and counts_up(np.sort(as_numbers(numbered)))
    return {k: name.strip('"') for k, name in numbered.items()} if is_numbered else lines
