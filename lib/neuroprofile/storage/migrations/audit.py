"""The design and the table of the watch, of audits up to release 0.2.0, converted to their current form."""

from typing import Any

import pandas as pd

# Those audits recorded a failed input check only as a warning. These words tell which check it was.
CHECK_BY_WORDS = {
    "fits this model better": "preprocessing",
    "sigmoid": "sigmoids",
    "16-bit pictures in": "pixels",
    "of the test set has pixels": "pixels",
}


def design_to_current(design: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    """An audit's stored design, with the keys that it may lack. `warnings` are those of its audit.json."""
    failed_checks = [
        [check, warning]
        for warning in warnings
        for words, check in CHECK_BY_WORDS.items()
        if words in warning
    ]
    return {"effects": {}, "failed_checks": failed_checks} | design


def watch_table_to_current(table: pd.DataFrame) -> pd.DataFrame:
    """Those audits stored only rates, and measured a watch that guessed a threshold under an alarm."""
    if "on_alarm" in table:
        return table
    counts = {}
    for rule in ("fixed_", ""):
        n_wrong = table["n"] * table[f"{rule}accepted"] * table[f"{rule}wrong"]
        counts[f"{rule}n_wrong"] = n_wrong.astype(float).fillna(0).round().astype(int)
    return table.assign(**counts, on_alarm="adapt")
