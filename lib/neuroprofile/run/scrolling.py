"""Run All jumps to the last cell, so an error further up would go unseen."""

from typing import Any

from IPython import get_ipython
from IPython.display import display

_INTO_VIEW = {"application/javascript": "setTimeout(() => element.scrollIntoView({block: 'center'}), 300)"}


def scroll_to_errors() -> None:
    if shell := get_ipython():
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    if result.error_in_exec:
        display(_INTO_VIEW, raw=True)
