"""Returning freed memory to the operating system.

Batches of texts differ in shape, so their tensors leave gaps in the C library's heap that later ones do not fit. glibc
keeps those gaps in memory, and over 100,000 texts they add up to several hundred MB.
"""

import ctypes
import platform


def release_freed_memory() -> None:
    """Give back the unused pages of glibc's heap. Other C libraries have no such call."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
