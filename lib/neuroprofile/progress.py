"""Progress bars that reach the terminal of a batch run as well as a notebook run by hand."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tqdm import tqdm

PROGRESS_FILE = "NEUROPROFILE_PROGRESS_FILE"
_FORMAT = "{desc}: {n_fmt}/{total_fmt} {unit} [{elapsed}<{remaining}]{postfix}"
_OPEN_FORMAT = "{desc}: {n_fmt} {unit} [{elapsed}]{postfix}"


@contextmanager
def progress(description: str | None, total: int | None, unit: str = "images") -> Iterator[tqdm]:
    """A bar, silent without a description. A batch run names a file for it, to keep notebooks clean."""
    with ExitStack() as stack:
        relay = os.environ.get(PROGRESS_FILE)
        stream = stack.enter_context(Path(relay).open("a", encoding="utf-8")) if relay else sys.stderr
        yield stack.enter_context(
            tqdm(
                desc=description,
                total=total,
                unit=unit,
                file=stream,
                disable=description is None,
                mininterval=1.0,
                bar_format=_OPEN_FORMAT if total is None else _FORMAT,
            )
        )
