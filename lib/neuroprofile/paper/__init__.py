"""The paper's claims and table layouts. Nothing else knows of the paper's numbers."""

from neuroprofile.paper.agreement import noise_effect, rotation_agreement
from neuroprofile.paper.evidence import printed_tables
from neuroprofile.paper.judging import distances_under, judge_claims, judge_variant
from neuroprofile.paper.layouts import (
    SET_TITLES,
    claim_layouts,
    comparison_layouts,
    distance_layouts,
    verdicts_side_by_side,
)
from neuroprofile.paper.slips import list_slips
from neuroprofile.paper.verdicts import MANY

__all__ = [
    "MANY",
    "SET_TITLES",
    "claim_layouts",
    "comparison_layouts",
    "distance_layouts",
    "distances_under",
    "judge_claims",
    "judge_variant",
    "list_slips",
    "noise_effect",
    "printed_tables",
    "rotation_agreement",
    "verdicts_side_by_side",
]
