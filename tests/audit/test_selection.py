"""Telling a selected set of labels from a random sample."""

import numpy as np
import pandas as pd
import pytest

from neuroprofile.audit.selection import notes_on_sampling, why_no_guarantee
from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores

RISKS = np.linspace(0.001, 0.9, 1000)
ANY_RISKS = np.array([0.01, 0.6, 0.7, 0.8])
HIGH_RISKS = np.array([0.55, 0.6, 0.7, 0.8])
SCATTERED = [3, 10, 11, 40]


def record(is_wrong):
    scores = RiskScores(risks=RISKS, unfamiliarity=0 * RISKS, predictions=np.zeros(len(RISKS), int))
    return HeldOutRecord.of(scores, labels=is_wrong.astype(int))


@pytest.mark.parametrize(
    ("columns", "risks", "evidence"),
    [
        (None, ANY_RISKS, None),
        (None, HIGH_RISKS, "threshold rejects every one"),
        ({"accepted": [True, False, True, False]}, ANY_RISKS, None),
        ({"accepted": False, "position": SCATTERED}, HIGH_RISKS, "watch rejected every one"),
        ({"accepted": True, "position": SCATTERED}, ANY_RISKS, "watch accepted every one"),
        ({"accepted": [1, 0, 0, 0], "spot_check": [1, 1, 0, 0]}, ANY_RISKS, "apart from the spot checks"),
        ({"accepted": False, "spot_check": True}, HIGH_RISKS, None),
        # Under an alarm, the watch rejects even low risks, and every input in a row.
        ({"accepted": False, "position": SCATTERED}, ANY_RISKS, None),
        ({"accepted": False, "position": [7, 5, 6, 8]}, HIGH_RISKS, None),
    ],
)
def test_the_evidence_of_a_selection(columns, risks, evidence):
    table = columns and pd.DataFrame(columns, index=range(len(risks))).astype(str)
    warning = why_no_guarantee(table, risks > 0.65, risks, record(RISKS > 0.5))
    assert evidence in warning if evidence else warning is None


def test_an_audit_without_a_threshold_selects_nothing():
    assert why_no_guarantee(None, HIGH_RISKS > 0.65, HIGH_RISKS, record(RISKS > 0)) is None


def test_corrections_alone_are_a_selection():
    assert "corrections" in why_no_guarantee(None, ANY_RISKS > 0, ANY_RISKS, record(RISKS > 0.5))


def test_spot_checks_get_a_note_unless_they_are_a_whole_period():
    table = pd.DataFrame({"accepted": True, "spot_check": True, "position": SCATTERED})
    assert "favour uncertain" in notes_on_sampling(table.astype(str))[0]
    assert notes_on_sampling(table.assign(position=range(4)).astype(str)) == []
