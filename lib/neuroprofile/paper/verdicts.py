"""The kinds of rule that claims share, each beside its words."""

from typing import NamedTuple

import pandas as pd

from neuroprofile.stats.tables import MIN_IMAGES

HOLDS, PARTLY, FAILS, UNTESTED, NOT_APPLICABLE = "holds", "partly", "fails", "untested", "not applicable"
TOO_FEW = "no class has enough images"


class Finding(NamedTuple):
    seen: str
    verdict: str


def graded(wholly: bool, partly: bool) -> str:
    return HOLDS if wholly else PARTLY if partly else FAILS


BY_CLASS = (
    f"Judged by class: it holds if all classes with {MIN_IMAGES} images or more pass, partly if half do."
)


def by_class(met: pd.Series, outcome: str, detail: str) -> Finding:
    if met.empty:
        return Finding(TOO_FEW, UNTESTED)
    verdict = graded(met.all(), 2 * met.sum() >= len(met))
    return Finding(f"{outcome} in {tally(met, 'classes')}; {detail}", verdict)


TWO_PARTS = "One of the two is enough for partly."


def two_parts(first: bool, second: bool) -> str:
    return graded(first and second, first or second)


MANY = 0.25


def many_failures(rows: pd.DataFrame, share_column: str, where: str) -> Finding:
    """Whether, over all these classes together, `MANY` of the failures lie under their class's limit."""
    if (total := rows["n"].sum()) < MIN_IMAGES:
        return Finding("too few failures in classes that have such a percentile", UNTESTED)
    share = round((rows["n"] * rows[share_column]).sum()) / total
    return Finding(f"{share:.1%} of {total:,} failures lie under {where}", HOLDS if share >= MANY else FAILS)


def tally(met: pd.Series, things: str) -> str:
    return f"{int(met.sum())} of {len(met)} {things}"
