"""Whether a labelled set was selected by a threshold, and so is no random sample of its source.

A certified threshold holds only for inputs that are drawn like the labelled ones. But the labels that a team has at
hand are often those of the rejected inputs, since only these go to review. No test can prove that a sample is random.
This module looks for evidence of the usual ways in which it is not.
"""

import numpy as np
import pandas as pd

from neuroprofile.detectors.held_out import HeldOutRecord
from neuroprofile.stats.acceptance import MAX_ERRORS

# The targets that a team may have run the first audit at, from the strictest on.
LIKELY_TARGETS = (*MAX_ERRORS, 0.1, 0.2)
_TRUE = ("true", "1", "1.0")  # as CSV, JSON and spreadsheets write it, in lower case

NO_GUARANTEE = (
    "The labelled inputs do not look like a random sample of the new source: {evidence}. "
    "So the thresholds' guarantee does not apply, and the results describe only these inputs. "
    "Refit on all inputs of some period, or on the watch's spot checks."
)


def why_no_guarantee(
    columns: pd.DataFrame | None, wrong: np.ndarray, old_risks: np.ndarray, old_record: HeldOutRecord
) -> str | None:
    """A warning if the labelled inputs seem to be only rejected, only accepted or only corrected ones, or else None.

    Args:
        columns: the further columns of the labelled set, as text. Those that a watch adds are read.
        wrong: (inputs,), whether each prediction is wrong.
        old_risks: (inputs,), their risks under the first audit.
        old_record: the first audit's, from which its thresholds come.
    """
    if columns is not None and _is_whole_period(columns):
        return None
    # Spot checks are drawn at random, whatever the watch decides. Only the other rows can have been selected.
    is_spot_check = _flags(columns, "spot_check")
    if is_spot_check is not None and is_spot_check.all():
        return None
    if wrong.all():
        return NO_GUARANTEE.format(evidence="every prediction is wrong, as in a set of corrections")

    thresholds = (old_record.threshold(max_error) for max_error in LIKELY_TARGETS)
    strictest = next(filter(None, thresholds), 0.0)
    # An audit without a threshold rejects every input, so rejection selects nothing.
    lacks_low_risks = strictest > 0 and old_risks.min() > strictest

    is_accepted = _flags(columns, "accepted")
    if is_accepted is None:
        evidence = "the first audit's threshold rejects every one of them"
        return NO_GUARANTEE.format(evidence=evidence) if lacks_low_risks else None

    chosen = is_accepted if is_spot_check is None else is_accepted[~is_spot_check]
    # A watch that rejects even the lowest risks has raised its alarm, under which it rejects every input.
    rejected_everything = not is_accepted.any() and not lacks_low_risks
    if rejected_everything or 0 < chosen.mean() < 1:
        return None
    decision = "accepted" if chosen.all() else "rejected"
    exception = "" if (is_accepted == chosen[0]).all() else ", apart from the spot checks"
    return NO_GUARANTEE.format(evidence=f"the watch {decision} every one of them{exception}")


def notes_on_sampling(columns: pd.DataFrame | None) -> list[str]:
    """A note if the rows are a watch's spot checks, which are random but not equally likely."""
    is_spot_check = _flags(columns, "spot_check")
    if columns is None or is_spot_check is None or not is_spot_check.all() or _is_whole_period(columns):
        return []
    return [
        "These inputs are spot checks, which favour uncertain predictions. "
        "The accuracy here is therefore usually too low, and the thresholds are usually stricter than they need be."
    ]


def _flags(columns: pd.DataFrame | None, name: str) -> np.ndarray | None:
    """(rows,), a column of truth values, or None if there is no such column."""
    if columns is None or name not in columns:
        return None
    return columns[name].str.lower().isin(_TRUE).to_numpy()


def _is_whole_period(columns: pd.DataFrame) -> bool:
    """Whether the rows are consecutive in the watch's stream, so that none was passed over."""
    if "position" not in columns or "accepted" not in columns:
        return False
    positions = np.unique(pd.to_numeric(columns["position"], errors="coerce"))
    return len(positions) > 1 and bool((np.diff(positions) == 1).all())
