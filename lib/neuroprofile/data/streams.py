"""Reading a file's bytes or text, gzipped or not, within limits on its size."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer

from neuroprofile.storage.files import PathLike

MAX_FILE_BYTES = 256 * 2**30
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_LINE_BYTES = 64 * 2**20


def check_unpacked_size(origin: PathLike, size: float) -> None:
    if size > MAX_UNPACKED_BYTES:
        found = f"The content of {origin} is over the limit of {MAX_UNPACKED_BYTES >> 30} GiB."
        raise ValueError(f"{found} Use less, or a plain .npy file of uint8 or float32, which stays on disk.")


@contextmanager
def unzipped(path: Path) -> Iterator[Any]:
    """A file's bytes as a stream. Its content shows if it is gzipped: browsers unpack a download and keep .gz."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Use a sample of it.")
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is cut short or damaged ({error}). Download or copy it again.") from error


def first_bytes(path: Path) -> bytes:
    """Enough of the unzipped file to tell its format."""
    with unzipped(path) as stream:
        start = stream.read(512)
    if not start or start.lstrip(b"\xef\xbb\xbf \r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise ValueError(f"{path} is {'a web page, not data' if start else 'empty'}. Download it again.")
    return start


def read_text(path: Path) -> str:
    """The text of a file, gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    content = bytearray()
    with unzipped(path) as stream:
        while block := stream.read(MAX_LINE_BYTES):
            if len(block) == MAX_LINE_BYTES and b"\n" not in block and b"\r" not in block:
                raise ValueError(f"{path} has a line over the limit of {MAX_LINE_BYTES >> 20} MiB. Use .npy.")
            content += block
            check_unpacked_size(path, len(content))
    # Given every encoding, the library takes a short Western file for Chinese or Arabic.
    likely = ["utf_16_le", "utf_16_be"] if 0 in content[:8] else ["utf_8", "cp1252"]
    likely += ["utf_16", "utf_32"]
    found = charset_normalizer.from_bytes(bytes(content), threshold=9, cp_isolation=likely)
    # It may also rank Windows-1252 above valid UTF-8.
    best = next((each for each in found if each.encoding == "utf_8"), found.best())
    if best is None or "\0" in (text := str(best)):
        raise ValueError(f"{path} is damaged, or in an unknown encoding. Save it again as UTF-8.")
    return text
