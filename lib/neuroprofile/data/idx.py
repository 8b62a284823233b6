"""IDX, the format of MNIST and its relatives: a type, the axis lengths, then big-endian values."""

import io
import math
import struct
import tempfile
from pathlib import Path

import numpy as np

from neuroprofile.data import limits, on_disk
from neuroprofile.data.streams import BLOCK_BYTES, first_bytes, unzipped
from neuroprofile.files import writing

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _TYPES and 1 <= start[3] <= 4


def byte_header(shape: tuple[int, ...]) -> bytes:
    """The header of an IDX file that holds unsigned bytes in this shape."""
    return struct.pack(f">HBB{len(shape)}I", 0, 0x08, len(shape), *shape)


def read_idx(path: Path, lazy: bool = False) -> np.ndarray:
    start = first_bytes(path)
    if not is_idx(start) or len(start) < 4 + 4 * start[3]:
        raise ValueError(f"{path} does not begin with an IDX header. Download or save it again.")
    dtype, shape = np.dtype(_TYPES[start[2]]), struct.unpack_from(f">{start[3]}I", start, 4)
    promised = math.prod(shape) * dtype.itemsize
    if promised == 0:
        raise ValueError(f"{path} holds no values: its header gives the shape {shape}. Save it again.")
    limits.check_unpacked_size(path, promised)

    # Memory grows with what the file holds, not with what its header promises.
    to_disk = lazy and promised > on_disk.LARGE_BYTES
    with unzipped(path) as stream, tempfile.TemporaryFile() if to_disk else io.BytesIO() as content:
        stream.read(4 + 4 * len(shape))
        while content.tell() <= promised and (block := stream.read(BLOCK_BYTES)):
            with writing(f"A temporary file in {tempfile.gettempdir()}"):
                content.write(block)
        if content.tell() != promised:
            held = "more" if content.tell() > promised else f"only {content.tell():,}"
            raise ValueError(
                f"{path} is damaged: its header promises {promised:,} bytes for the shape {shape}, and it holds "
                f"{held}. Download or save it again."
            )
        content.seek(0)
        if to_disk:
            return np.memmap(content, dtype, "r", shape=shape)
        values = np.empty(shape, dtype)
        content.readinto(values.reshape(-1).view(np.uint8).data)
        return values
