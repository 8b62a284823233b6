"""The lines of a text file, whatever its encoding, line ends and compression."""

import io
import json
import re
from collections.abc import Generator
from pathlib import Path

from neuroprofile.data import limits
from neuroprofile.data.streams import estimated_unzipped_size, first_bytes, unzipped


def is_text(start: bytes) -> bool:
    return not re.search(r"[\0-\x08\x0e-\x19\x1b-\x1f]", start.decode(_encoding(start), "ignore"))


def numbered_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """Each line without its ending, numbered from 1 as an editor shows it."""
    limits.check_unpacked_size(path, estimated_unzipped_size(path))
    encoding = _encoding(first_bytes(path))
    number = total = 0
    with unzipped(path) as stream, io.TextIOWrapper(stream, encoding, "replace") as text:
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
            if encoding == "latin-1" and not line.isascii():
                line = _decoded(line.encode("latin-1"))
            yield number, line.rstrip("\n\x1a").lstrip("\ufeff")


def _encoding(start: bytes) -> str:
    """UTF-16 or UTF-32, by the mark or the first Latin character. Else Latin-1, which leaves the bytes as they are."""
    found = (json.detect_encoding(part) for part in (start, start[start.find(0) // 2 * 2 :]))
    return next((name for name in found if not name.startswith("utf-8")), "latin-1")


def _decoded(line: bytes) -> str:
    """By the line, since a table's first accent may come past any sample that a detector could be given."""
    try:
        return line.decode("utf-8")
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")
