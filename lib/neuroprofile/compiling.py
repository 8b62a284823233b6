"""Inner loops, compiled by numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Without the GIL, and kept on disk where that can be done."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(nogil=True, cache=True, **options)(function)
        except RuntimeError:  # no folder is writable, as in a read-only container
            return numba.njit(nogil=True, **options)(function)

    return decorate
