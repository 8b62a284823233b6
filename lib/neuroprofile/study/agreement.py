"""How far a run's numbers agree with those that the paper prints, and with the same study under other seeds."""

import math
from typing import Any, NamedTuple

import pandas as pd

from neuroprofile.display import span
from neuroprofile.stats.by_class import threshold
from neuroprofile.study.claims import printed_tables
from neuroprofile.study.folder import Run
from neuroprofile.study.variability import BEST_BASELINE

_SAME_SIZE_FACTOR = 2  # two effects within this factor of each other count as equally large; our own choice
_PRINTED_DECIMALS = 3  # of Cliff's delta, in the paper and in our report


class NoiseEffect(NamedTuple):
    """The distances of noise images, in the class that is most often predicted for them.

    Attributes:
        class_index: That class.
        share: The share of all noise images that are predicted as that class.
        mean: The mean distance of those noise images.
        train_mean: The mean distance of the class's training images.
        threshold: The 95th percentile of the class's test distances.
        papers_mean: The paper's value for `mean`, or NaN if it has none that is comparable.
        replicates: Whether `mean - train_mean` is within a factor of 2 of the paper's, or None without the paper's.
    """

    class_index: int
    share: float
    mean: float
    train_mean: float
    threshold: float
    papers_mean: float
    replicates: bool | None


def noise_effect(distances: pd.DataFrame, *, is_paper_data: bool) -> NoiseEffect | None:
    """Measure how far noise lies beyond the training images, and compare that with the paper's Tables II and IV.

    `distances` has a row for each image, with its "set", "prediction" and "distance". The result is None if the
    class that takes the most noise lacks the distances of noise, training or test images.
    """
    noise_predictions = distances.prediction[distances["set"] == "noise"]
    class_index = int(noise_predictions.mode()[0])
    in_class = distances[distances.prediction == class_index].dropna(subset="distance")
    by_set = {name: rows.distance for name, rows in in_class.groupby("set")}
    if not by_set.keys() >= {"noise", "train", "test"}:
        return None
    noise_mean = by_set["noise"].mean()
    train_mean = by_set["train"].mean()

    papers_mean = math.nan
    replicates = None
    if is_paper_data:
        printed = printed_tables().distances.set_index(["class", "set"])["mean"]
        papers_mean = printed[class_index, "noise"]
        ratio = (noise_mean - train_mean) / (papers_mean - printed[class_index, "train"])
        if pd.notna(ratio):
            replicates = bool(1 / _SAME_SIZE_FACTOR <= ratio <= _SAME_SIZE_FACTOR)
    return NoiseEffect(
        class_index=class_index,
        share=(noise_predictions == class_index).mean(),
        mean=noise_mean,
        train_mean=train_mean,
        threshold=threshold(by_set["test"]),
        papers_mean=papers_mean,
        replicates=replicates,
    )


def compare_with_seeds(ranges: pd.DataFrame, tests: pd.DataFrame) -> pd.DataFrame:
    """Set the paper's Table VIII, and this run's version of it, against the prediction intervals of other seeds.

    This run is a control. It uses the same code as the other seeds, so it shows how often a true repetition falls
    outside the intervals.

    Args:
        ranges: One network's rows of `delta_ranges`.
        tests: This run's table of `compare_sets`.

    Returns:
        The rows of `ranges` for rotation that have an interval and both values, with this run's delta as "own", and
        the columns "paper_inside" and "own_inside". A run that stored no intervals gets no rows.
    """
    compared = ["predicted_low", "predicted_high", "paper", "own"]
    own = tests[["set", "class"]].assign(own=tests.cliffs_delta)
    table = ranges[ranges["set"] == "rotation"].merge(own, on=["set", "class"])
    table = table.reindex(columns=table.columns.union(compared, sort=False)).dropna(subset=compared)
    # Python rounds as the tables are formatted, whereas pandas can differ in the last digit.
    shown = table[compared].map(lambda value: round(float(value), _PRINTED_DECIMALS))
    return table.assign(
        paper_inside=shown.paper.between(shown.predicted_low, shown.predicted_high),
        own_inside=shown.own.between(shown.predicted_low, shown.predicted_high),
    )


class OtherSeeds:
    """The runs of a sweep that repeat the standard study under other seeds, for the report to quote.

    Attributes:
        n: The number of those runs. It is 0 if `run` is not the standard study, or its sweep does not repeat that.
    """

    def __init__(self, run: Run, *, is_standard: bool) -> None:
        self.n = 0
        if not (is_standard and run.manifest.has("tables/variability_headlines.csv")):
            return
        standard = run.facts("notes/sweep")["standard"]
        if not standard:
            return

        def standard_rows(name: str, key_columns: list[str]) -> pd.DataFrame:
            table = run.table(f"variability_{name}")
            matches = table[key_columns].astype(str) == [standard[column] for column in key_columns]
            return table[matches.all(axis=1)]

        self.n = int(standard_rows("runs", ["data", "network"]).runs.sum())
        self._deltas = standard_rows("deltas", ["data", "network"])
        self._headlines = standard_rows("headlines", ["group"])
        self._claims = standard_rows("claims", ["group"])
        self._margins = standard_rows("monitor", ["group"])

    def extremes(self, measure: str, detector: str, set_name: str) -> list[float]:
        """The lowest and the highest value in one row of `headline_ranges`, or nothing if there is no such row."""
        if not self.n:
            return []
        rows = self._headlines.query("measure == @measure and detector == @detector and set == @set_name")
        return [*rows.lowest.dropna(), *rows.highest.dropna()]

    def span(self, measure: str, detector: str, set_name: str, spec: str = ".0%") -> str:
        """Those `extremes` in words, such as "62% to 66%", or an empty text."""
        extremes = self.extremes(measure, detector, set_name)
        return span(extremes, spec) if extremes else ""

    def margins(self) -> pd.DataFrame:
        """The rows of `monitor_margins` that compare the monitor with each run's best baseline."""
        if not self.n:
            return pd.DataFrame()
        return self._margins[self._margins.against == BEST_BASELINE]

    def holding(self, claim: int, set_name: str) -> str:
        """In how many of the runs a claim holds, such as "4 of 5"."""
        rows = self._claims.query("claim == @claim and set == @set_name")
        return f"{rows.holds.sum()} of {rows.judged.sum()}"

    def noise_deltas(self, class_index: int) -> list[dict[str, Any]]:
        """The row of `delta_ranges` for the noise in one class, in a list that is empty if there is no such row."""
        if not self.n:
            return []
        return self._deltas.query("set == 'noise' and `class` == @class_index").to_dict("records")

    def against_paper(self, tests: pd.DataFrame) -> pd.DataFrame:
        """The table of `compare_with_seeds` for these runs, given this run's `tests`."""
        return compare_with_seeds(self._deltas, tests) if self.n else pd.DataFrame()
