"""The rule behind each of the paper's claims: what the evidence shows, and the verdict that follows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.stats.effect_sizes import delta_size
from neuroprofile.stats.evidence import MIN_IMAGES, Evidence
from neuroprofile.stats.samples import require_columns
from neuroprofile.stats.tables import MIN_NOISE_IMAGES
from neuroprofile.stats.two_sample import AD_FLOOR

HOLDS, PARTLY, FAILS, UNTESTED, NOT_APPLICABLE = "holds", "partly", "fails", "untested", "not applicable"
OTHER_TESTS = {"ks_p": "Kolmogorov-Smirnov", "ad_p": "Anderson-Darling", "ranksum_p": "rank-sum"}
TOO_FEW = "no class has enough images"


class Finding(NamedTuple):
    seen: str
    verdict: str


def not_normal(neurons: pd.DataFrame) -> Finding:
    require_columns(neurons, ["n", "non_normal_share"], "neurons")
    shares = neurons.loc[neurons["n"] >= MIN_IMAGES, "non_normal_share"].dropna()
    return _by_class(shares >= 0.9, "met", f"{_span(shares, '.1%')} of varying neurons fail the test")


def held_out_like_train(evidence: Evidence) -> Finding:
    deltas = evidence.deltas("test")
    return _by_class(deltas.map(delta_size) == "negligible", "negligible", f"delta {_span(deltas, '.3f')}")


def noise_far_from_train(evidence: Evidence) -> Finding:
    deltas = evidence.deltas("noise")
    met = (deltas.map(delta_size) == "large") & (deltas < 0)
    return _by_class(met, "large and negative", f"delta {_span(deltas, '.3f')}")


def noise_favours_named_classes(evidence: Evidence) -> Finding:
    counts = evidence.of("noise")["n"]
    if (total := counts.sum()) < MIN_IMAGES:
        return Finding("too few noise images", UNTESTED)
    favoured, shunned = counts.loc[[6, 8]].sum() / total, counts.loc[[3, 5, 7]].sum() / total
    seen = f"classes 6 and 8 take {favoured:.1%} of the noise; 3, 5 and 7 take {shunned:.2%}"
    return Finding(seen, _two_parts(favoured >= 0.8, shunned < 0.01))


def where_noise_went(evidence: Evidence) -> Finding:
    counts = evidence.of("noise")["n"]
    if not counts.any():
        return Finding("no noise images", NOT_APPLICABLE)
    top = (counts[counts > 0] / counts.sum()).nlargest(2)
    shares = " and ".join(f"class {k} takes {share:.1%}" for k, share in top.items())
    seen = f"{shares} of the noise; none goes to {_count(counts == 0, 'classes')}"
    return Finding(seen, NOT_APPLICABLE)


def failures_spread_wide(evidence: Evidence, set_name: str) -> Finding:
    failures, test = evidence.paired(set_name, "test")
    stds = f"std {_span(failures['std'], '.1f')} against {_span(test['std'], '.1f')} for test images"
    return _by_class(failures["std"] > test["std"], "wider", stds)


def named_classes_differ(evidence: Evidence, set_name: str) -> Finding:
    sizes = evidence.deltas(set_name).abs()
    if missing := sorted(set(evidence.of(set_name).index) - set(sizes.index)):
        # Places in a ranking mean nothing while some entrants are absent.
        return Finding(f"too few images to rank every class (short: {_listed(missing)})", UNTESTED)
    # A tie takes the worst of its places, so that equal deltas cannot be both the largest and the smallest.
    largest = sizes.rank(method="max", ascending=False).loc[[1, 7, 9]].max() <= 4
    smallest = sizes.rank(method="max").loc[[2, 4, 5]].max() <= 5
    order = sizes.sort_values(ascending=False, kind="stable").index
    seen = f"classes from the largest delta to the smallest: {_listed(order)}"
    return Finding(seen, _two_parts(largest, smallest))


def how_classes_differ(evidence: Evidence, set_name: str) -> Finding:
    sizes = evidence.deltas(set_name).abs()
    if sizes.empty:
        return Finding(TOO_FEW, NOT_APPLICABLE)
    ends = f"{sizes.min():.3f} (class {sizes.idxmin()}) to {sizes.max():.3f} (class {sizes.idxmax()})"
    return Finding(f"the size of delta runs from {ends}", NOT_APPLICABLE)


def failures_evade(evidence: Evidence, set_name: str) -> Finding:
    rows = evidence.of(set_name)[evidence.of("test")["n"] >= MIN_IMAGES]
    return _pooled_quarter(rows, "under_test_p95", "the 95th percentile of their class's test images")


def failures_undercut_noise(evidence: Evidence, set_name: str) -> Finding:
    rows = evidence.of(set_name)[evidence.of("noise")["n"] >= MIN_NOISE_IMAGES]
    where = (
        f"the 1st percentile of their class's noise, in {len(rows)} of {len(evidence.of('noise'))} classes"
    )
    return _pooled_quarter(rows, "under_noise_p1", where)


def measures_agree(tests: pd.DataFrame, level: float) -> Finding:
    """`level` is the corrected one, at or under which a p-value rejects."""
    p_columns = ["es_p_valid", *OTHER_TESTS]
    require_columns(tests, ["set", *p_columns, "cliffs_delta", "cohens_d"], "tests")
    rows = tests[tests["set"].isin(["test", "noise", "rotation"])].dropna(subset=p_columns)
    if rows.empty:
        return Finding("no row has all four tests", UNTESTED)
    # Anderson-Darling's floor stands for every smaller p, so it rejects at any level.
    rejects = (rows[list(OTHER_TESTS)] <= level).assign(ad_p=rows["ad_p"] <= max(level, AD_FLOOR))
    agrees = rejects.eq(rows["es_p_valid"] <= level, axis=0)
    all_agree = agrees.all(axis=1)
    marked = rows[rows["cliffs_delta"].map(delta_size) != "negligible"]
    same_sign = np.sign(marked["cohens_d"]) == np.sign(marked["cliffs_delta"])
    each = ", ".join(f"{name} {agrees[column].sum()}" for column, name in OTHER_TESTS.items())
    seen = (
        f"all three agree in {_count(all_agree, 'rows')} ({each}); "
        f"d shares the sign of {_count(same_sign, 'deltas')} that are not negligible"
    )
    return Finding(seen, _two_parts(10 * all_agree.sum() >= 9 * len(rows), same_sign.all()))


def rotation_far_from_train(evidence: Evidence, set_name: str) -> Finding:
    deltas, n_classes = evidence.deltas(set_name), len(evidence.of(set_name))
    if deltas.empty:
        return Finding(TOO_FEW, UNTESTED)
    large = (deltas.map(delta_size) == "large").sum()
    seen = f"large in {large} of {n_classes} classes; delta {_span(deltas, '.3f')}"
    if len(deltas) < n_classes:
        seen += f"; too few images in {n_classes - len(deltas)}"
    return Finding(seen, _verdict(10 * large >= 7 * n_classes, 10 * large >= 4 * n_classes))


def _by_class(met: pd.Series, outcome: str, detail: str) -> Finding:
    if met.empty:
        return Finding(TOO_FEW, UNTESTED)
    verdict = _verdict(met.all(), 2 * met.sum() >= len(met))
    return Finding(f"{outcome} in {_count(met, 'classes')}; {detail}", verdict)


def _pooled_quarter(rows: pd.DataFrame, share_column: str, where: str) -> Finding:
    if (total := rows["n"].sum()) < MIN_IMAGES:
        return Finding("too few failures in classes that have such a percentile", UNTESTED)
    under = round((rows["n"] * rows[share_column]).sum())
    seen = f"{under / total:.1%} of {total:,} failures lie under {where}"
    return Finding(seen, HOLDS if 4 * under >= total else FAILS)


def _two_parts(first: bool, second: bool) -> str:
    return _verdict(first and second, first or second)


def _verdict(wholly: bool, partly: bool) -> str:
    return HOLDS if wholly else PARTLY if partly else FAILS


def _count(met: pd.Series, things: str) -> str:
    return f"{int(met.sum())} of {len(met)} {things}"


def _span(values: pd.Series, style: str) -> str:
    low, high = format(values.min(), style), format(values.max(), style)
    return low if low == high else f"{low} to {high}"


def _listed(classes: Iterable[int]) -> str:
    return ", ".join(map(str, classes))
