"""The paper's ten claims, each with the rule that judges it beside the words of that rule."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.data.dataset import Dataset
from neuroprofile.display import listed, span
from neuroprofile.stats import by_class
from neuroprofile.stats.by_class import MIN_IMAGES, MIN_NOISE_IMAGES, QUANTILE
from neuroprofile.stats.effect_sizes import SIZE_LIMITS
from neuroprofile.stats.two_sample import AD_FLOOR
from neuroprofile.storage.bundled import PAPER_TABLES

HOLDS, PARTLY, FAILS, UNTESTED, NOT_APPLICABLE = "holds", "partly", "fails", "untested", "not applicable"
NEGLIGIBLE, LARGE, MANY = SIZE_LIMITS["negligible"], SIZE_LIMITS["medium"], 0.25
COLUMNS = ["claim", "set", "rule", "paper", "ours", "verdict", "statement", "question"]
TOO_FEW = "no class has enough images"
_ENOUGH = f"{MIN_IMAGES} images or more"
BY_CLASS = f"Judged by class: it holds if all classes with {_ENOUGH} pass, partly if half do."
TWO_PARTS = "One of the two is enough for partly."
_PERCENTILE = f"{100 * QUANTILE:.0f}th percentile"


class Finding(NamedTuple):
    seen: str
    verdict: str


@dataclass(frozen=True)
class Evidence:
    """`table` is indexed by set and class. It has n, mean, std and cliffs_delta, and for a run the shares.

    A p-value in `tests` rejects at or under `level`, which is corrected for the number of classes.
    """

    table: pd.DataFrame
    tests: pd.DataFrame | None = None
    neurons: pd.DataFrame | None = None
    level: float = 0.0

    def of(self, set_name: str) -> pd.DataFrame:
        """One set's rows, indexed by class."""
        return self.table.xs(set_name)

    def paired(self, set_name: str, reference: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The rows of two sets, for the classes that have enough images in both."""
        rows, reference_rows = self.of(set_name), self.of(reference)
        enough = (rows["n"] >= MIN_IMAGES) & (reference_rows["n"] >= MIN_IMAGES)
        return rows[enough], reference_rows[enough]

    def deltas(self, set_name: str) -> pd.Series:
        """Cliff's delta of train against a set, for the classes with enough images."""
        return self.paired(set_name, "train")[0]["cliffs_delta"]


class Claim(ABC):
    """`question` is 1 for what the distributions are, and 2 for how they differ."""

    statement: str
    rule: str
    question = 2
    about = "rotation"

    @abstractmethod
    def judge(self, evidence: Evidence, name: str) -> Finding | None:
        """What the evidence shows of the set `name`. None if it lacks the table that this claim needs."""

    def in_paper(self, paper: Evidence) -> str:
        """What the paper reports. Our own rule reads its tables wherever those suffice."""
        finding = self.judge(paper, self.about)
        return finding.seen if finding else "asserted, without figures"


class AboutNamedClasses(Claim):
    elsewhere = "The claim names Fashion-MNIST's classes, so other data get a description and no verdict."

    @abstractmethod
    def describe(self, evidence: Evidence, name: str) -> Finding: ...


class NotNormal(Claim):
    statement, question, about, most = "Neurons do not fire in a bell curve", 1, "train", 0.9
    rule = f"The D'Agostino-Pearson test rejects normality for {most:.0%} or more of the neurons that vary. {BY_CLASS}"

    def judge(self, evidence: Evidence, name: str) -> Finding | None:
        if (neurons := evidence.neurons) is None:
            return None
        shares = neurons.loc[neurons["n"] >= MIN_IMAGES, "non_normal_share"].dropna()
        seen = f"{span(shares, '.1%')} of varying neurons fail the test"
        return across_classes(shares >= self.most, "met", seen)


class HeldOutLikeTrain(Claim):
    statement, about = "Test images score like training images", "test"
    rule = f"Cliff's delta of train against test is under {NEGLIGIBLE} in size. {BY_CLASS}"

    def judge(self, evidence: Evidence, name: str) -> Finding:
        deltas = evidence.deltas(name)
        return across_classes(deltas.abs() < NEGLIGIBLE, "negligible", f"delta {span(deltas, '.3f')}")


class NoiseFarFromTrain(Claim):
    statement, about = "Noise scores far beyond training images", "noise"
    rule = f"Cliff's delta of train against noise is {-LARGE} or lower. {BY_CLASS}"

    def judge(self, evidence: Evidence, name: str) -> Finding:
        deltas = evidence.deltas(name)
        return across_classes(deltas <= -LARGE, "large and negative", f"delta {span(deltas, '.3f')}")


class NoiseFavoursClasses(AboutNamedClasses):
    statement, question, about = "Most noise lands in a few classes", 1, "noise"
    favoured, most, shunned, little = (6, 8), 0.8, (3, 5, 7), 0.01
    rule = (
        f"Classes {listed(favoured)} take {most:.0%} or more of the noise, and {listed(shunned)} under "
        f"{little:.0%} in all. {TWO_PARTS}"
    )

    def judge(self, evidence: Evidence, name: str) -> Finding:
        counts = evidence.of(name)["n"]
        if (total := counts.sum()) < MIN_IMAGES:
            return Finding("too few noise images", UNTESTED)
        high, low = (counts.loc[list(classes)].sum() / total for classes in (self.favoured, self.shunned))
        seen = f"classes {listed(self.favoured)} take {high:.1%} of the noise; {listed(self.shunned)} take {low:.2%}"
        return Finding(seen, two_parts(high >= self.most, low < self.little))

    def describe(self, evidence: Evidence, name: str) -> Finding:
        counts = evidence.of(name)["n"]
        if not counts.any():
            return Finding("no noise images", NOT_APPLICABLE)
        top = (counts[counts > 0] / counts.sum()).nlargest(2)
        shares = listed(f"class {k} takes {share:.1%}" for k, share in top.items())
        return Finding(f"{shares} of the noise; none goes to {tally(counts == 0, 'classes')}", NOT_APPLICABLE)


class FailuresSpreadWide(Claim):
    statement, question = "Rotation failures cover a broad range of distances", 1
    rule = f"The failures' distances have a larger standard deviation than the test images'. {BY_CLASS}"

    def judge(self, evidence: Evidence, name: str) -> Finding:
        failures, test = (rows["std"] for rows in evidence.paired(name, "test"))
        seen = f"std {span(failures, '.1f')} against {span(test, '.1f')} for test images"
        return across_classes(failures > test, "wider", seen)


class ClassesDiffer(AboutNamedClasses):
    statement = "Rotation failures stand out more in some classes than in others"
    largest, smallest = (1, 7, 9), (2, 4, 5)
    rule = (
        f"Ranked by the size of delta, classes {listed(largest)} are in the top four, and {listed(smallest)} in "
        f"the bottom five. {TWO_PARTS}"
    )

    def judge(self, evidence: Evidence, name: str) -> Finding:
        sizes = evidence.deltas(name).abs()
        if missing := ", ".join(map(str, evidence.of(name).index.difference(sizes.index))):
            # Places in a ranking mean nothing while some entrants are absent.
            return Finding(f"too few images to rank every class (short: {missing})", UNTESTED)
        # A tie takes the worst of its places, so that equal deltas cannot be both the largest and the smallest.
        in_top_four = sizes.rank(method="max", ascending=False).loc[list(self.largest)].max() <= 4
        in_bottom_five = sizes.rank(method="max").loc[list(self.smallest)].max() <= 5
        order = ", ".join(map(str, sizes.sort_values(ascending=False, kind="stable").index))
        seen = f"classes from the largest delta to the smallest: {order}"
        return Finding(seen, two_parts(in_top_four, in_bottom_five))

    def describe(self, evidence: Evidence, name: str) -> Finding:
        sizes = evidence.deltas(name).abs()
        if sizes.empty:
            return Finding(TOO_FEW, NOT_APPLICABLE)
        ends = f"{sizes.min():.3f} (class {sizes.idxmin()}) to {sizes.max():.3f} (class {sizes.idxmax()})"
        return Finding(f"the size of delta runs from {ends}", NOT_APPLICABLE)


class FailuresEvade(Claim):
    statement = "Many failures pass for ordinary images"
    rule = (
        f"{MANY:.0%} or more of the failures score below the {_PERCENTILE} of test images. Pooled over failures, "
        "each against the percentile of its own class."
    )

    def judge(self, evidence: Evidence, name: str) -> Finding:
        rows = evidence.of(name)[evidence.of("test")["n"] >= MIN_IMAGES]
        return many_failures(rows, "under_test_p95", f"the {_PERCENTILE} of their class's test images")

    def in_paper(self, paper: Evidence) -> str:
        failures, test = (paper.of(name)["mean"] for name in ("rotation", "test"))
        k = (failures - test).abs().idxmin()
        means = f"failures average {failures[k]:.0f} and test images {test[k]:.0f}"
        return f"no share given; in the closest class, {k}, {means}"


class MeasuresAgree(Claim):
    statement, about, most = "The choice of test or effect size does not matter", "all", 0.9
    others = (("ks_p", "Kolmogorov-Smirnov"), ("ad_p", "Anderson-Darling"), ("ranksum_p", "rank-sum"))
    rule = (
        f"In {most:.0%} or more of the rows, {listed(dict(others).values())} all reach Epps-Singleton's decision "
        "at the Bonferroni level; and wherever delta is more than negligible, Cohen's d points the same way. "
        f"{TWO_PARTS}"
    )

    def judge(self, evidence: Evidence, name: str) -> Finding | None:
        if (tests := evidence.tests) is None:
            return None
        others, level = dict(self.others), evidence.level
        rows = tests[tests["set"].isin(["test", "noise", "rotation"])].dropna(subset=["es_p_valid", *others])
        if rows.empty:
            return Finding("no row has all four tests", UNTESTED)
        # Anderson-Darling's floor stands for every smaller p, so it rejects at any level.
        rejects = (rows[list(others)] <= level).assign(ad_p=rows["ad_p"] <= max(level, AD_FLOOR))
        agrees = rejects.eq(rows["es_p_valid"] <= level, axis=0)
        all_agree, marked = agrees.all(axis=1), rows[rows["cliffs_delta"].abs() >= NEGLIGIBLE]
        same_sign = np.sign(marked["cohens_d"]) == np.sign(marked["cliffs_delta"])
        each = ", ".join(f"{title} {agrees[column].sum()}" for column, title in others.items())
        signs = f"d shares the sign of {tally(same_sign, 'deltas')} that are not negligible"
        seen = f"all three agree in {tally(all_agree, 'rows')} ({each}); {signs}"
        return Finding(seen, two_parts(all_agree.mean() >= self.most, same_sign.all()))


class RotationFarFromTrain(Claim):
    statement, most, some = "Rotation failures score far from training images", 0.7, 0.4
    rule = (
        f"Cliff's delta of train against the failures is {LARGE} or more in size for at least {most:.0%} of all "
        f"classes; {some:.0%} is enough for partly."
    )

    def judge(self, evidence: Evidence, name: str) -> Finding:
        deltas, n_classes = evidence.deltas(name), len(evidence.of(name))
        if deltas.empty:
            return Finding(TOO_FEW, UNTESTED)
        large = (deltas.abs() >= LARGE).sum()
        seen = f"large in {large} of {n_classes} classes; delta {span(deltas, '.3f')}"
        if len(deltas) < n_classes:
            seen += f"; too few images in {n_classes - len(deltas)}"
        return Finding(seen, graded(large / n_classes >= self.most, large / n_classes >= self.some))


class FailuresUndercutNoise(Claim):
    statement = "Rotation failures reach distances that noise leaves untouched"
    rule = (
        f"{MANY:.0%} or more of the failures score below the 1st percentile of noise. Pooled over the failures in "
        f"classes with {MIN_NOISE_IMAGES} noise images or more, each against its own class's percentile."
    )

    def judge(self, evidence: Evidence, name: str) -> Finding:
        enough = evidence.of("noise")["n"] >= MIN_NOISE_IMAGES
        where = f"the 1st percentile of their class's noise, in {tally(enough, 'classes')}"
        return many_failures(evidence.of(name)[enough], "under_noise_p1", where)

    def in_paper(self, paper: Evidence) -> str:
        noise = paper.of("noise")
        lower = (paper.of("rotation")["mean"] < noise["mean"])[noise["n"] >= MIN_NOISE_IMAGES]
        classes = f"{lower.sum()} of the {len(lower)} classes with {MIN_NOISE_IMAGES} noise images"
        return f"no share given; failures average less than noise in {classes}"


CLAIMS: dict[int, Claim] = {
    1: NotNormal(),
    2: HeldOutLikeTrain(),
    3: NoiseFarFromTrain(),
    4: NoiseFavoursClasses(),
    5: FailuresSpreadWide(),
    6: ClassesDiffer(),
    7: FailuresEvade(),
    8: MeasuresAgree(),
    9: RotationFarFromTrain(),
    10: FailuresUndercutNoise(),
}


def judge_claims(
    distances: pd.DataFrame,
    dataset: Dataset,
    *,
    tests: pd.DataFrame | None = None,
    neurons: pd.DataFrame | None = None,
    alpha: float = 0.05,
) -> pd.DataFrame:
    """A row per claim, and for claims about rotation a row per rotation set.

    `tests` comes from `compare_sets` and `neurons` from `describe_neurons`; without them claims 8 and 1 are
    left out. On other data than the paper's, its column is empty, and claims 4 and 6 are not applicable.
    """
    seen = {name for table in (distances, tests) if table is not None for name in table["set"].unique()}
    rotations = ["rotation", "rotation_bounded"] if "rotation_bounded" in seen else ["rotation"]
    names, others = [""] * dataset.n_classes, ["test", "noise", *rotations]
    figures = _joined(
        by_class.summarise(distances, names, ["train", *others]),
        by_class.class_deltas(distances, dataset.n_classes, others),
        by_class.share_inside(distances, names, rotations),
    )
    evidence = Evidence(figures, tests, neurons, alpha / dataset.n_classes)
    paper = Evidence(_joined(*printed_tables()))
    rows = []
    for number, claim in CLAIMS.items():
        judge, rule = claim.judge, claim.rule
        if isinstance(claim, AboutNamedClasses) and not dataset.is_paper_data:
            judge, rule = claim.describe, claim.elsewhere
        reported = claim.in_paper(paper) if dataset.is_paper_data else ""
        for name in rotations if claim.about == "rotation" else [claim.about]:
            if finding := judge(evidence, name):
                rows.append((number, name, rule, reported, *finding, claim.statement, claim.question))
    return pd.DataFrame(rows, columns=COLUMNS)


def printed_tables() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Tables II to V (distances) and VI to VIII (tests), as the paper prints them."""
    return pd.read_csv(PAPER_TABLES / "distances.csv"), pd.read_csv(PAPER_TABLES / "tests.csv")


def graded(wholly: bool, partly: bool) -> str:
    return HOLDS if wholly else PARTLY if partly else FAILS


def across_classes(met: pd.Series, outcome: str, detail: str) -> Finding:
    if met.empty:
        return Finding(TOO_FEW, UNTESTED)
    verdict = graded(met.all(), 2 * met.sum() >= len(met))
    return Finding(f"{outcome} in {tally(met, 'classes')}; {detail}", verdict)


def two_parts(first: bool, second: bool) -> str:
    return graded(first and second, first or second)


def many_failures(rows: pd.DataFrame, share_column: str, where: str) -> Finding:
    """Whether, over all these classes together, `MANY` of the failures lie under their class's limit."""
    if (total := rows["n"].sum()) < MIN_IMAGES:
        return Finding("too few failures in classes that have such a percentile", UNTESTED)
    share = round((rows["n"] * rows[share_column]).sum()) / total
    return Finding(f"{share:.1%} of {total:,} failures lie under {where}", HOLDS if share >= MANY else FAILS)


def tally(met: pd.Series, things: str) -> str:
    return f"{int(met.sum())} of {len(met)} {things}"


def _joined(table: pd.DataFrame, *others: pd.DataFrame) -> pd.DataFrame:
    """Indexed by set and class, with the further columns of the `others`."""
    for other in others:
        table = table.merge(other, on=["set", "class"], how="left", suffixes=("", " again"))
    return table.set_index(["set", "class"])
