"""The paper's ten claims, and the rules by which we judge them.

The paper scores an image by its *distance*, which says how unlikely its neurons' activations are for the predicted
class. It compares the distances of four sets of images: training images, test images, noise, and *rotation
failures*, which are rotated images that the network misclassifies. Most claims concern Cliff's delta of the training
images against another set. Delta runs from -1 to 1, and is -1 if the whole other set has the larger distances.

The paper states its claims in words, so the rules and their limits are our own. We set them after a first trial.
Each claim is a class that holds the wording of its rule beside the code that applies the rule.
"""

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

HOLDS = "holds"
PARTLY = "partly"
FAILS = "fails"
UNTESTED = "untested"  # the run has too few images to judge the claim
NOT_APPLICABLE = "not applicable"  # the claim names classes that the run's data do not have

NEGLIGIBLE = SIZE_LIMITS["negligible"]  # a smaller |delta| is conventionally called negligible
LARGE = SIZE_LIMITS["medium"]  # from this |delta| on, an effect is conventionally called large
MANY = 0.25  # the share of failures that we call "many"; our own choice

_TOO_FEW = "no class has enough images"
_BY_CLASS = (
    f"Each class with at least {MIN_IMAGES} images is checked. The claim holds if all of them meet this condition, "
    "and holds partly if at least half do."
)
_TWO_PARTS = "The claim holds if both conditions are met, and holds partly if one is."
_PERCENTILE = f"{100 * QUANTILE:.0f}th percentile"


class PrintedTables(NamedTuple):
    """The paper's numbers. Both tables have a row for each "set" and "class", and name their "table" in the paper."""

    distances: pd.DataFrame
    tests: pd.DataFrame


def printed_tables() -> PrintedTables:
    """Tables II to V (`distances`) and VI to VIII (`tests`), as the paper prints them."""
    return PrintedTables(
        distances=pd.read_csv(PAPER_TABLES / "distances.csv"),
        tests=pd.read_csv(PAPER_TABLES / "tests.csv"),
    )


class Finding(NamedTuple):
    """What was observed, in words for a reader, and the verdict that follows from it."""

    observed: str
    verdict: str


@dataclass(frozen=True)
class Measurements:
    """The numbers from which the claims are judged: those of a run, or those that the paper prints.

    Attributes:
        table: Indexed by set and class. It has the "n", "mean" and "std" of the distances, and "cliffs_delta".
            A run's table also has the columns of `share_inside`.
        tests: The table of `compare_sets`, if there is one.
        neurons: The table of `describe_neurons`, if there is one.
        alpha: The significance level for `tests`, already corrected for the number of classes.
    """

    table: pd.DataFrame
    tests: pd.DataFrame | None = None
    neurons: pd.DataFrame | None = None
    alpha: float = 0.0

    def of(self, set_name: str) -> pd.DataFrame:
        """One set's rows, indexed by class."""
        return self.table.xs(set_name)

    def comparable_classes(self, first_set: str, second_set: str) -> pd.Series:
        """For each class, whether both sets have enough images in it."""
        return (self.of(first_set)["n"] >= MIN_IMAGES) & (self.of(second_set)["n"] >= MIN_IMAGES)

    def deltas(self, set_name: str) -> pd.Series:
        """Cliff's delta of the training images against a set, for each class with enough images."""
        return self.of(set_name)["cliffs_delta"][self.comparable_classes(set_name, "train")]


class Claim(ABC):
    """One claim of the paper.

    Attributes:
        statement: The claim in one sentence.
        rule: How we judge it, in words.
        question: The paper's research question: 1 asks what the distributions are, and 2 how they differ.
        about: The set of images that it concerns. A claim about "rotation" is judged on each set of rotation failures.
    """

    statement: str
    rule: str
    question = 2
    about = "rotation"

    @abstractmethod
    def judge(self, measured: Measurements, set_name: str) -> Finding | None:
        """Apply the rule to one set. The result is None if `measured` lacks the table that this claim needs."""

    def in_paper(self, paper: Measurements) -> str:
        """What the paper reports. By default, that is what our rule observes in the paper's tables."""
        finding = self.judge(paper, self.about)
        return finding.observed if finding else "stated without numbers"


class AboutNamedClasses(Claim):
    """A claim about particular classes of Fashion-MNIST, which cannot be judged on other data."""

    rule_on_other_data = (
        "The claim names classes of Fashion-MNIST, so on other data it gets a description and no verdict."
    )

    @abstractmethod
    def describe(self, measured: Measurements, set_name: str) -> str:
        """What other data show of the same matter."""


class NotNormal(Claim):
    """Within a class, a neuron's activations are not normally distributed."""

    statement = "Activations are not normally distributed"
    question = 1
    about = "train"
    min_share = 0.9  # of the neurons
    rule = (
        f"The D'Agostino-Pearson test rejects normality for at least {min_share:.0%} of the non-constant neurons. "
        f"{_BY_CLASS}"
    )

    def judge(self, measured: Measurements, set_name: str) -> Finding | None:
        """Count the classes in which enough of the neurons fail the test of normality."""
        neurons = measured.neurons
        if neurons is None:
            return None
        shares = neurons.loc[neurons["n"] >= MIN_IMAGES, "non_normal_share"].dropna()
        detail = f"normality is rejected for {span(shares, '.1%')} of the non-constant neurons"
        return _finding_by_class(shares >= self.min_share, "the condition is met", detail)


class HeldOutLikeTrain(Claim):
    """Test and training images have the same distribution of distances."""

    statement = "Test images have distances like those of training images"
    about = "test"
    rule = (
        f"Cliff's delta between training and test images is negligible: its absolute value is under {NEGLIGIBLE}. "
        f"{_BY_CLASS}"
    )

    def judge(self, measured: Measurements, set_name: str) -> Finding:
        deltas = measured.deltas(set_name)
        return _finding_by_class(deltas.abs() < NEGLIGIBLE, "the effect is negligible", _delta_range(deltas))


class NoiseFarFromTrain(Claim):
    """Noise has much larger distances than training images."""

    statement = "Noise images have much larger distances than training images"
    about = "noise"
    rule = (
        f"Cliff's delta between training and noise images is {-LARGE} or lower, a large effect. {_BY_CLASS}"
    )

    def judge(self, measured: Measurements, set_name: str) -> Finding:
        deltas = measured.deltas(set_name)
        return _finding_by_class(deltas <= -LARGE, "the effect is large and negative", _delta_range(deltas))


class NoiseFavoursClasses(AboutNamedClasses):
    """The network predicts the same few classes for most noise images."""

    statement = "Most noise images are assigned to a few particular classes"
    question = 1
    about = "noise"
    frequent_classes = (6, 8)  # Shirt and Bag
    min_frequent_share = 0.8
    rare_classes = (3, 5, 7)  # Dress, Sandal and Sneaker
    max_rare_share = 0.01
    rule = (
        f"First, at least {min_frequent_share:.0%} of the noise images are assigned to classes "
        f"{listed(frequent_classes)}. Second, under {max_rare_share:.0%} are assigned to classes "
        f"{listed(rare_classes)}. {_TWO_PARTS}"
    )

    def judge(self, measured: Measurements, set_name: str) -> Finding:
        """Compare the shares of the noise that the frequent and the rare classes take with their limits."""
        counts = measured.of(set_name)["n"]
        total = counts.sum()
        if total < MIN_IMAGES:
            return Finding("too few noise images", UNTESTED)
        frequent_share = counts.loc[list(self.frequent_classes)].sum() / total
        rare_share = counts.loc[list(self.rare_classes)].sum() / total
        observed = (
            f"classes {listed(self.frequent_classes)} get {frequent_share:.1%} of the noise images; "
            f"classes {listed(self.rare_classes)} get {rare_share:.2%}"
        )
        conditions = [frequent_share >= self.min_frequent_share, rare_share < self.max_rare_share]
        return Finding(observed, verdict_of(conditions))

    def describe(self, measured: Measurements, set_name: str) -> str:
        """Name the two classes that take the most noise, and count those that take none."""
        counts = measured.of(set_name)["n"]
        if not counts.any():
            return "no noise images"
        shares = counts[counts > 0] / counts.sum()
        top_two = listed(f"class {k} gets {share:.1%}" for k, share in shares.nlargest(2).items())
        return f"{top_two} of the noise images; {_tally(counts == 0)} classes get none"


class FailuresSpreadWide(Claim):
    """The distances of rotation failures vary more than those of test images."""

    statement = "The distances of rotation failures vary widely"
    question = 1
    rule = f"The failures' distances have a larger standard deviation than those of test images. {_BY_CLASS}"

    def judge(self, measured: Measurements, set_name: str) -> Finding:
        comparable = measured.comparable_classes(set_name, "test")
        failure_std = measured.of(set_name)["std"][comparable]
        test_std = measured.of("test")["std"][comparable]
        detail = (
            f"the standard deviation is {span(failure_std, '.1f')} for failures, "
            f"and {span(test_std, '.1f')} for test images"
        )
        return _finding_by_class(failure_std > test_std, "failures vary more", detail)


class ClassesDiffer(AboutNamedClasses):
    """The effect of rotation on the distance is largest and smallest in the classes that the paper names."""

    statement = "Rotation failures stand out most and least in the classes that the paper names"
    largest = (1, 7, 9)  # Trouser, Sneaker and Ankle boot
    smallest = (2, 4, 5)  # Pullover, Coat and Sandal
    rule = (
        f"The classes are ranked by the absolute value of Cliff's delta. First, classes {listed(largest)} are in the "
        f"top four. Second, classes {listed(smallest)} are in the bottom five. {_TWO_PARTS}"
    )

    def judge(self, measured: Measurements, set_name: str) -> Finding:
        """Rank the classes by |delta|. Ranks are comparable with the paper's only if no class is missing."""
        sizes = measured.deltas(set_name).abs()
        missing = measured.of(set_name).index.difference(sizes.index)
        if len(missing):
            return Finding(
                f"the ranking needs more images in these classes: {', '.join(map(str, missing))}", UNTESTED
            )

        # Tied classes get the worst of their ranks, so that equal deltas cannot be both largest and smallest.
        rank_from_top = sizes.rank(method="max", ascending=False)
        rank_from_bottom = sizes.rank(method="max")
        in_top_four = rank_from_top.loc[list(self.largest)].max() <= 4
        in_bottom_five = rank_from_bottom.loc[list(self.smallest)].max() <= 5
        order = sizes.sort_values(ascending=False, kind="stable").index
        observed = f"the classes, from the largest effect to the smallest: {', '.join(map(str, order))}"
        return Finding(observed, verdict_of([in_top_four, in_bottom_five]))

    def describe(self, measured: Measurements, set_name: str) -> str:
        """Name the classes with the smallest and the largest |delta|."""
        sizes = measured.deltas(set_name).abs()
        if sizes.empty:
            return _TOO_FEW
        return (
            f"the absolute delta ranges from {sizes.min():.3f} (class {sizes.idxmin()}) "
            f"to {sizes.max():.3f} (class {sizes.idxmax()})"
        )


class FailuresEvade(Claim):
    """A threshold on the distance, at a false-positive rate of 5%, misses many rotation failures."""

    statement = "A threshold on the distance misses many rotation failures"
    rule = (
        f"Each failure's distance is compared with the {_PERCENTILE} of the test images in its predicted class. "
        f"The claim holds if at least {MANY:.0%} of all failures lie below that threshold."
    )

    def judge(self, measured: Measurements, set_name: str) -> Finding:
        has_threshold = measured.of("test")["n"] >= MIN_IMAGES
        failures = measured.of(set_name)[has_threshold]
        return _pooled_finding(failures, "under_test_p95", f"the {_PERCENTILE} of their class's test images")

    def in_paper(self, paper: Measurements) -> str:
        failure_means = paper.of("rotation")["mean"]
        test_means = paper.of("test")["mean"]
        closest = (failure_means - test_means).abs().idxmin()
        return (
            f"no percentage is given; the means are closest in class {closest}, "
            f"at {failure_means[closest]:.0f} for failures and {test_means[closest]:.0f} for test images"
        )


class MeasuresAgree(Claim):
    """Other two-sample tests agree with the paper's Epps-Singleton test, and Cohen's d with Cliff's delta."""

    statement = "Other statistical tests and effect sizes give the same conclusions"
    about = "all"
    min_share = 0.9  # of the comparisons, of which there is one for each set and class
    other_tests = {"ks_p": "Kolmogorov-Smirnov", "ad_p": "Anderson-Darling", "ranksum_p": "rank-sum"}  # noqa: RUF012
    rule = (
        "Training images are compared with test images, noise images and rotation failures in each class. "
        f"First, in at least {min_share:.0%} of these comparisons, the {listed(other_tests.values())} tests all "
        "agree with the Epps-Singleton test on significance, after Bonferroni's correction. Second, Cohen's d has "
        f"the sign of Cliff's delta wherever delta is not negligible. {_TWO_PARTS}"
    )

    def judge(self, measured: Measurements, set_name: str) -> Finding | None:
        """Compare the tests' decisions, and the effect sizes' signs, over the paper's three comparisons."""
        tests = measured.tests
        if tests is None:
            return None
        rejects = self.rejections(tests, measured.alpha)
        if rejects.empty:
            return Finding("no comparison has enough images for all four tests", UNTESTED)
        agrees = rejects[list(self.other_tests)].eq(rejects["es_p_valid"], axis=0)
        all_agree = agrees.all(axis=1)

        rows = tests.loc[rejects.index]
        effects = rows[rows["cliffs_delta"].abs() >= NEGLIGIBLE]
        same_sign = np.sign(effects["cohens_d"]) == np.sign(effects["cliffs_delta"])

        observed = (
            f"all four tests agree in {_tally(all_agree)} comparisons ({all_agree.mean():.1%}); "
            f"Cohen's d has the same sign as {_tally(same_sign)} deltas that are not negligible"
        )
        return Finding(observed, verdict_of([all_agree.mean() >= self.min_share, same_sign.all()]))

    def rejections(self, tests: pd.DataFrame, alpha: float) -> pd.DataFrame:
        """Whether each of the four tests (a column) is significant, in those rows of `tests` that the rule counts."""
        rows = tests[tests["set"].isin(["test", "noise", "rotation"])]
        p_values = rows[["es_p_valid", *self.other_tests]].dropna()
        rejects = p_values <= alpha
        # SciPy reports every smaller Anderson-Darling p-value as this floor, so the floor rejects at any level.
        rejects["ad_p"] |= p_values["ad_p"] <= AD_FLOOR
        return rejects


class RotationFarFromTrain(Claim):
    """In most classes, rotation failures and training images differ by a large effect."""

    statement = "The distances of rotation failures differ greatly from those of training images"
    share_to_hold = 0.7  # of the classes
    share_for_partly = 0.4
    rule = (
        f"Cliff's delta between training images and failures is large if its absolute value is at least {LARGE}. "
        f"The claim holds if delta is large in at least {share_to_hold:.0%} of all classes, "
        f"and holds partly from {share_for_partly:.0%}."
    )

    def judge(self, measured: Measurements, set_name: str) -> Finding:
        """Count the large effects. A class with too few images counts against the claim."""
        deltas = measured.deltas(set_name)
        if deltas.empty:
            return Finding(_TOO_FEW, UNTESTED)
        n_classes = len(measured.of(set_name))
        n_large = (deltas.abs() >= LARGE).sum()
        observed = f"the effect is large in {n_large} of {n_classes} classes; {_delta_range(deltas)}"
        if len(deltas) < n_classes:
            observed += f"; classes with too few images: {n_classes - len(deltas)}"
        share = n_large / n_classes
        return Finding(observed, verdict_of([share >= self.share_to_hold, share >= self.share_for_partly]))


class FailuresUndercutNoise(Claim):
    """Many rotation failures have smaller distances than nearly all noise."""

    statement = "Many rotation failures have smaller distances than almost all noise images"
    rule = (
        "Each failure's distance is compared with the 1st percentile of the noise images in its predicted class. "
        f"Only classes with at least {MIN_NOISE_IMAGES} noise images count. The claim holds if at least {MANY:.0%} "
        "of their failures lie below that percentile."
    )

    def judge(self, measured: Measurements, set_name: str) -> Finding:
        has_noise = measured.of("noise")["n"] >= MIN_NOISE_IMAGES
        limit = f"the 1st percentile of their class's noise images; {_tally(has_noise)} classes count"
        return _pooled_finding(measured.of(set_name)[has_noise], "under_noise_p1", limit)

    def in_paper(self, paper: Measurements) -> str:
        """Compare the means, since the paper prints no percentiles."""
        noise = paper.of("noise")
        is_lower = paper.of("rotation")["mean"] < noise["mean"]
        is_lower = is_lower[noise["n"] >= MIN_NOISE_IMAGES]
        return (
            f"no percentage is given; failures have a lower mean distance than noise in {is_lower.sum()} of the "
            f"{len(is_lower)} classes with at least {MIN_NOISE_IMAGES} noise images"
        )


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
    """Judge the paper's claims on the results of a run.

    Args:
        distances: A row for each image, with its "set", "prediction" and "distance".
        dataset: The run's data. On other data than the paper's, claims 4 and 6 are not applicable.
        tests: The table of `compare_sets`. Without it, claim 8 is left out.
        neurons: The table of `describe_neurons`. Without it, claim 1 is left out.
        alpha: The significance level, before Bonferroni's correction for the number of classes.

    Returns:
        A row for each "claim" and each "set" that it is judged on. The row has the "rule", what the "paper" reports
        (empty on other data), what we observed ("ours"), the "verdict", the "statement" and the "question".
    """
    rotation_sets = ["rotation"]
    if any(table is not None and "rotation_bounded" in table["set"].unique() for table in (distances, tests)):
        rotation_sets.append("rotation_bounded")
    other_sets = ["test", "noise", *rotation_sets]
    class_names = [""] * dataset.n_classes  # findings refer to a class by its index
    table = _joined_by_set_and_class(
        by_class.summarise(distances, class_names, ["train", *other_sets]),
        by_class.class_deltas(distances, dataset.n_classes, other_sets),
        by_class.share_inside(distances, class_names, rotation_sets),
    )
    ours = Measurements(table, tests=tests, neurons=neurons, alpha=alpha / dataset.n_classes)
    paper = Measurements(_joined_by_set_and_class(*printed_tables()))

    rows = []
    for number, claim in CLAIMS.items():
        set_names = rotation_sets if claim.about == "rotation" else [claim.about]
        for set_name in set_names:
            finding: Finding | None
            if isinstance(claim, AboutNamedClasses) and not dataset.is_paper_data:
                rule = claim.rule_on_other_data
                finding = Finding(claim.describe(ours, set_name), NOT_APPLICABLE)
            else:
                rule = claim.rule
                finding = claim.judge(ours, set_name)
            if finding is None:
                continue
            row = {
                "claim": number,
                "set": set_name,
                "rule": rule,
                "paper": claim.in_paper(paper) if dataset.is_paper_data else "",
                "ours": finding.observed,
                "verdict": finding.verdict,
                "statement": claim.statement,
                "question": claim.question,
            }
            rows.append(row)
    return pd.DataFrame(rows)


def verdict_of(conditions: pd.Series | list[bool]) -> str:
    """A claim holds if all of its conditions are met, and holds partly if at least half of them are."""
    if all(conditions):
        return HOLDS
    if 2 * sum(conditions) >= len(conditions):
        return PARTLY
    return FAILS


def _finding_by_class(is_met: pd.Series, outcome: str, detail: str) -> Finding:
    """The finding for a condition on each class. `outcome` says in a few words that the condition is met."""
    if is_met.empty:
        return Finding(_TOO_FEW, UNTESTED)
    return Finding(f"{outcome} in {_tally(is_met)} classes; {detail}", verdict_of(is_met))


def _pooled_finding(failures: pd.DataFrame, share_column: str, limit: str) -> Finding:
    """Whether, over all classes together, `MANY` of the failures lie under their own class's limit.

    Args:
        failures: A row for each class, with its number of failures in "n".
        share_column: The column with the share of those failures that lie under the limit.
        limit: The limit in words.
    """
    total = failures["n"].sum()
    if total < MIN_IMAGES:
        return Finding("too few failures in classes that have such a percentile", UNTESTED)
    n_under = round((failures["n"] * failures[share_column]).sum())
    share = n_under / total
    return Finding(f"{share:.1%} of {total:,} failures lie under {limit}", verdict_of([share >= MANY]))


def _delta_range(deltas: pd.Series) -> str:
    return f"delta is {span(deltas, 'z.3f')}"


def _tally(is_met: pd.Series) -> str:
    """How many of the values are true, such as "7 of 10"."""
    return f"{int(is_met.sum())} of {len(is_met)}"


def _joined_by_set_and_class(table: pd.DataFrame, *others: pd.DataFrame) -> pd.DataFrame:
    """`table` with the columns of the `others`, indexed by set and class. Its own columns keep their names."""
    for other in others:
        table = table.merge(other, on=["set", "class"], how="left", suffixes=("", " again"))
    return table.set_index(["set", "class"])
