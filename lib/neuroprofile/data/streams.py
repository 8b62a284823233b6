"""Reading a file's bytes, gzipped or not."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from neuroprofile.data import limits

BLOCK_BYTES = 2**22


def is_gzipped(path: Path) -> bool:
    """By content, not by name: browsers unpack a download and leave its .gz in place."""
    with path.open("rb") as stream:
        return stream.read(2) == b"\x1f\x8b"


@contextmanager
def unzipped(path: Path) -> Iterator[BinaryIO]:
    limits.check_file_size(path)
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as stream:
            yield cast(BinaryIO, stream)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is cut short or damaged ({error}). Download or copy it again.") from error


def estimated_unzipped_size(path: Path) -> int:
    """From how well the file's start is packed, since gzip records the size only modulo 4 GiB."""
    size = path.stat().st_size
    if not is_gzipped(path):
        return size
    with path.open("rb") as stream:
        packed = stream.read(2**16)
    try:
        return size * len(zlib.decompressobj(wbits=31).decompress(packed)) // len(packed)
    except zlib.error:  # reading the file will report the damage
        return size


def first_bytes(path: Path) -> bytes:
    """Enough of the unzipped file to tell its format."""
    with unzipped(path) as stream:
        start = stream.read(512)
    if not start:
        raise ValueError(f"{path} is empty. Download or save it again.")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise ValueError(f"{path} is a web page, not data: its download probably failed. Download it again.")
    return start
