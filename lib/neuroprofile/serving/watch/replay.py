"""Playing a log to a watch as if it were live, to measure the watch."""

import numpy as np
import pandas as pd

from neuroprofile.serving.watch.watch import HISTORY_STEP, Watch


def replayed(watch: Watch, stream: pd.DataFrame, label_delay: int | None = None) -> pd.DataFrame:
    """Give the rows to the watch, `HISTORY_STEP` at a time.

    Args:
        watch: which may have seen other rows before.
        stream: logged scores, with the true `label` if there is a `label_delay`.
        label_delay: how many rows later each spot check gets its label. By default none does.

    Returns:
        The watch's tables in one, with its `alarm` after each call.
    """
    tables = []
    for start in range(0, len(stream), HISTORY_STEP):
        table = watch.add(stream.iloc[start : start + HISTORY_STEP])
        tables.append(table.assign(alarm=watch.status().alarm))
        if label_delay is not None and start >= label_delay:
            due = tables[(start - label_delay) // HISTORY_STEP]
            watch.add_labels(due[due.spot_check])
    return pd.concat(tables)


def rows_until_alarm(played: pd.DataFrame) -> int | None:
    """After how many rows of a `replayed` stream its first alarm was seen, if one was."""
    raised = np.flatnonzero(played.alarm != "")
    return min(len(played), raised[0] + HISTORY_STEP) if len(raised) else None
