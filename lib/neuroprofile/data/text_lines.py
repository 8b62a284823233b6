"""The lines of a text file, whatever its encoding, line ends and compression."""

import codecs
import io
from collections.abc import Generator
from pathlib import Path

from neuroprofile.data import limits
from neuroprofile.data.streams import estimated_unzipped_size, first_bytes, unzipped

_WHITESPACE = b"\t\n\v\f\r"


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file that starts with these bytes is in one of them."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high, low in (
        ("utf-16-le", start[1::2], start[::2]),
        ("utf-16-be", start[::2], start[1::2]),
    ):
        if 0 not in low and high.count(0) > len(high) / 2:
            return encoding
    return None


def is_text(start: bytes) -> bool:
    return wide_encoding(start) is not None or all(byte >= 32 or byte in _WHITESPACE for byte in start)


def numbered_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """Each line without its ending, numbered from 1 as an editor shows it."""
    limits.check_unpacked_size(path, estimated_unzipped_size(path))
    encoding = wide_encoding(first_bytes(path))
    number = total = 0
    # Latin-1 maps bytes to characters one to one, which leaves the choice of encoding to each line.
    with unzipped(path) as stream, io.TextIOWrapper(stream, encoding or "latin-1", "replace") as text:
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
            if encoding is None and not line.isascii():
                line = _decoded(line.encode("latin-1"))
            yield number, line.rstrip("\n\x1a").lstrip("\ufeff")


def _decoded(line: bytes) -> str:
    try:
        return line.decode("utf-8")
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")
