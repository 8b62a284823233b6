"""The paper's ten claims, each with its rule, the paper's figures, ours and a computed verdict."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd

from neuroprofile.stats import rules
from neuroprofile.stats.evidence import MIN_IMAGES, Evidence
from neuroprofile.stats.rules import Finding
from neuroprofile.stats.samples import require_columns
from neuroprofile.stats.tables import MIN_NOISE_IMAGES

COLUMNS = ["claim", "set", "statement", "question", "rule", "paper", "ours", "verdict"]
PAPER_CLASSES = 10
BY_CLASS = (
    f"Judged by class: it holds if all classes with {MIN_IMAGES} images or more pass, partly if half do."
)
TWO_PARTS = "One of the two is enough for partly."
ONLY_FASHION = "The claim names Fashion-MNIST's classes, so other data get a description and no verdict."


@dataclass(frozen=True)
class Claim:
    """`question` is 1 for what the distributions are, and 2 for how they differ."""

    statement: str
    question: int
    rule: str


CLAIMS = {
    1: Claim(
        "Neurons do not fire in a bell curve",
        1,
        f"The D'Agostino-Pearson test rejects normality for 90% or more of the neurons that vary. {BY_CLASS}",
    ),
    2: Claim(
        "Test images score like training images",
        2,
        f"Cliff's delta of train against test is under 0.147 in size. {BY_CLASS}",
    ),
    3: Claim(
        "Noise scores far beyond training images",
        2,
        f"Cliff's delta of train against noise is -0.474 or lower. {BY_CLASS}",
    ),
    4: Claim(
        "Most noise lands in a few classes",
        1,
        f"Classes 6 and 8 take 80% or more of the noise, and 3, 5 and 7 under 1% in all. {TWO_PARTS}",
    ),
    5: Claim(
        "Rotation failures cover a broad range of distances",
        1,
        f"The failures' distances have a larger standard deviation than the test images'. {BY_CLASS}",
    ),
    6: Claim(
        "Rotation failures stand out more in some classes than in others",
        2,
        "Ranked by the size of delta, classes 1, 7 and 9 are in the top four, and 2, 4 and 5 in the bottom "
        f"five. {TWO_PARTS}",
    ),
    7: Claim(
        "Many failures pass for ordinary images",
        2,
        "25% or more of the failures score below the 95th percentile of test images. Pooled over failures, "
        "each against the percentile of its own class.",
    ),
    8: Claim(
        "The choice of test or effect size does not matter",
        2,
        "In 90% or more of the rows, Kolmogorov-Smirnov, Anderson-Darling and rank-sum all reach "
        "Epps-Singleton's decision at the Bonferroni level; and wherever delta is more than negligible, "
        f"Cohen's d points the same way. {TWO_PARTS}",
    ),
    9: Claim(
        "Rotation failures score far from training images",
        2,
        "Cliff's delta of train against the failures is 0.474 or more in size for at least 70% of all "
        "classes; 40% is enough for partly.",
    ),
    10: Claim(
        "Rotation failures reach distances that noise leaves untouched",
        2,
        "25% or more of the failures score below the 1st percentile of noise. Pooled over the failures in "
        f"classes with {MIN_NOISE_IMAGES} noise images or more, each against its own class's percentile.",
    ),
}


def judge_claims(
    distances: pd.DataFrame,
    tests: pd.DataFrame | None,
    neurons: pd.DataFrame | None,
    *,
    n_classes: int,
    paper_distances: pd.DataFrame | None = None,
    paper_tests: pd.DataFrame | None = None,
    alpha: float = 0.05,
) -> pd.DataFrame:
    """A row per claim, and for claims about rotation a row per rotation set.

    `tests` comes from `compare_sets` and `neurons` from `describe_neurons`; without them claims 8 and 1
    are left out. Pass the paper's two tables exactly when the images are Fashion-MNIST: without them the
    `paper` column is empty, and claims 4 and 6 are "not applicable".
    """
    require_columns(distances, ["set"], "distances")
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}.")
    reported = _paper_column(paper_distances, paper_tests, n_classes)
    claims = dict(CLAIMS)
    noise_rule, ranking_rule = rules.noise_favours_named_classes, rules.named_classes_differ
    if not reported:
        claims |= {number: replace(CLAIMS[number], rule=ONLY_FASHION) for number in (4, 6)}
        noise_rule, ranking_rule = rules.where_noise_went, rules.how_classes_differ

    rotation_sets = ["rotation"]
    if any(table is not None and (table["set"] == "rotation_bounded").any() for table in (distances, tests)):
        rotation_sets.append("rotation_bounded")
    evidence = Evidence.of_run(distances, n_classes, rotation_sets)
    rotation_rules: dict[int, Callable[[Evidence, str], Finding]] = {
        5: rules.failures_spread_wide,
        6: ranking_rule,
        7: rules.failures_evade,
        9: rules.rotation_far_from_train,
        10: rules.failures_undercut_noise,
    }
    findings = {
        (2, "test"): rules.held_out_like_train(evidence),
        (3, "noise"): rules.noise_far_from_train(evidence),
        (4, "noise"): noise_rule(evidence),
    }
    for number, rule in rotation_rules.items():
        findings |= {(number, name): rule(evidence, name) for name in rotation_sets}
    if neurons is not None:
        findings[1, "train"] = rules.not_normal(neurons)
    if tests is not None:
        findings[8, "all"] = rules.measures_agree(tests, alpha / n_classes)

    rows = []
    for (number, name), finding in sorted(findings.items()):
        claim = claims[number]
        rows.append(
            (number, name, claim.statement, claim.question, claim.rule, reported.get(number, ""), *finding)
        )
    return pd.DataFrame(rows, columns=COLUMNS)


def _paper_column(
    distances: pd.DataFrame | None, tests: pd.DataFrame | None, n_classes: int
) -> dict[int, str]:
    """What the paper reports for each claim: our own rules read its tables wherever those suffice."""
    if distances is None and tests is None:
        return {}
    if distances is None or tests is None:
        raise ValueError("Pass both of the paper's tables, or neither.")
    if n_classes != PAPER_CLASSES:
        raise ValueError(
            f"The paper's tables have {PAPER_CLASSES} classes, not {n_classes}. Omit them for other data."
        )
    paper = Evidence.of_paper(distances, tests)
    failures, test, noise = (paper.of(name)["mean"] for name in ("rotation", "test", "noise"))
    nearest = (failures - test).abs().idxmin()
    under_noise = (failures < noise)[paper.of("noise")["n"] >= MIN_NOISE_IMAGES]
    return {
        1: "asserted, without figures",
        2: rules.held_out_like_train(paper).seen,
        3: rules.noise_far_from_train(paper).seen,
        4: rules.noise_favours_named_classes(paper).seen,
        5: rules.failures_spread_wide(paper, "rotation").seen,
        6: rules.named_classes_differ(paper, "rotation").seen,
        7: f"no share given; in the closest class, {nearest}, failures average {failures[nearest]:.0f} and "
        f"test images {test[nearest]:.0f}",
        8: "asserted, without figures",
        9: rules.rotation_far_from_train(paper, "rotation").seen,
        10: f"no share given; failures average less than noise in {under_noise.sum()} of the "
        f"{len(under_noise)} classes with {MIN_NOISE_IMAGES} noise images",
    }
