"""The lines of a text file, whatever its encoding, line ends and compression."""

import codecs
import io
import json
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

from neuroprofile.data import limits
from neuroprofile.data.streams import estimated_unzipped_size, first_bytes, unzipped


def _as_windows_text(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# A table's first accent may come a million lines down, past any sample that a detector could be given.
codecs.register_error("as_windows_text", _as_windows_text)


def is_text(start: bytes) -> bool:
    return not re.search(r"[\0-\x08\x0e-\x19\x1b-\x1f]", start.decode(json.detect_encoding(start), "ignore"))


def numbered_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """Each line without its ending, numbered from 1 as an editor shows it."""
    limits.check_unpacked_size(path, estimated_unzipped_size(path))
    encoding = json.detect_encoding(first_bytes(path))
    number = total = 0
    with unzipped(path) as stream, io.TextIOWrapper(stream, encoding, "as_windows_text") as text:
        while line := text.readline(limits.MAX_LINE_BYTES + 1):
            number, total = number + 1, total + len(line)
            limits.check_unpacked_size(path, total)
            if len(line) > limits.MAX_LINE_BYTES:
                raise ValueError(
                    f"{path}, line {number}: over the limit of {limits.MAX_LINE_BYTES >> 20} MiB for a line. "
                    "Write one image a line, or use a .npy file."
                )
            if "\0" in line:
                raise ValueError(f"{path}, line {number}: zero bytes, so the file is damaged. Save it again.")
            yield number, line.rstrip("\n\x1a").lstrip("\ufeff")
