"""Making an error in a notebook hard to miss, when all cells are run at once in JupyterLab."""

import sys
import time
from typing import Any

# A kernel skips only those cells that are already queued when it reports an error. After a quick error, JupyterLab
# is still sending the cells of Run All, so the kernel waits this long for them.
_QUEUEING_SECONDS = 0.5
# Scrolls to the cell that displays it, once JupyterLab has finished its own scrolling.
_INTO_VIEW = {"application/javascript": "setTimeout(() => element.scrollIntoView({block: 'center'}), 300)"}


def stop_at_errors() -> None:
    """Make JupyterLab's Run All stop at the first cell that fails, and scroll to its error.

    Without this, Run All jumps to the last cell, so an error further up goes unseen. It can also run the later cells
    on the variables of an earlier run. The call lasts until the kernel restarts, and does nothing outside IPython.

    Example:
        >>> from neuroprofile import stop_at_errors
        >>> stop_at_errors()
    """
    ipython = sys.modules.get("IPython")  # not imported here, since it is an optional dependency
    shell = ipython.get_ipython() if ipython else None
    if shell and _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    from IPython.display import display

    if result is not None and not result.success:
        time.sleep(_QUEUEING_SECONDS)
        display(_INTO_VIEW, raw=True)
