"""How often a network errs, and what it takes one class for."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from neuroprofile.glossary import plain
from neuroprofile.plots.charts import dots, heat_maps, histograms, lines
from neuroprofile.plots.theme import unless_empty

MOST_INVOLVED = 12


@unless_empty
def learning_curves(history: pd.DataFrame) -> Figure:
    curves = history.melt("epoch")
    curves[["images", "measure"]] = curves.variable.str.split("_", expand=True)
    return lines(curves, x="epoch", y="value", panel="measure", hue="images")


def confusion(counts: pd.DataFrame, titles: list[str]) -> Figure:
    """`counts` has the columns label, prediction and count."""
    shares = _shares(counts, "count", list(range(len(titles))), titles)
    shares = shares.rename(columns=dict(enumerate(titles)))
    return heat_maps(
        {"": shares}, spec=".0%", limits=(0, 1), label="share of the true class", hide_under=0.0051
    )


@unless_empty
def turns(counts: pd.DataFrame, titles: list[str]) -> Figure:
    """A matrix for each family, from the columns label, prediction and n, among the classes most involved."""
    involved = counts.melt("n", ["label", "prediction"]).groupby("value").n.sum().nlargest(MOST_INVOLVED)
    by_family = counts.groupby("family", sort=False)
    matrices = {plain(name): _shares(rows, "n", sorted(involved.index), titles) for name, rows in by_family}
    return heat_maps(
        matrices, spec=".0%", limits=(0, 1), label="share of the class's failures", hide_under=0.3
    )


@unless_empty
def failing_angles(failures: pd.DataFrame) -> Figure:
    failures = failures.assign(set=failures["set"].map(plain))
    return histograms(failures, value="rotate", panel="set", label="degrees, counter-clockwise")


def failure_rates(rates: pd.DataFrame, units: Mapping[str, str]) -> Figure:
    """The tables of `Failures.curves`, with a column "family"."""
    curves = rates.assign(
        unit=rates["class"],
        line=np.where(rates["class"] < 0, "all classes", "one class"),
        x_label=rates.family.map(units),
        family=rates.family.map(plain),
    )
    return lines(
        curves,
        x="strength",
        y="failure_rate",
        panel="family",
        hue="line",
        shares=True,
        faint="one class",
        label="images that have failed",
    )


@unless_empty
def fine_tuning(rates: pd.DataFrame) -> Figure:
    rates = rates.assign(family=rates.family.map(plain))
    return dots(rates, row="family", value="failure_rate", hue="model", shares=True, label="images that fail")


def aurocs(results: pd.DataFrame) -> Figure:
    """A table from `stats.contest`, with the mean first and the best detector on top."""
    matrix = results.pivot(index="detector", columns="set", values="auroc").rename_axis(
        index=None, columns=None
    )
    matrix = matrix[list(dict.fromkeys(["mean", *results["set"]]))].sort_values("mean", ascending=False)
    matrix = matrix.rename(index=plain, columns=plain)
    return heat_maps({"": matrix}, spec=".3f", limits=(0.5, 1), label="AUROC")


def estimates(table: pd.DataFrame) -> Figure:
    """A row for each set: its accuracy, our estimate from low to high, and the rivals' guesses."""
    guesses = table.melt("set", ["accuracy", "estimate", "atc", "confidence"], "kind", "share")
    bounds = table[["set", "low", "high"]].assign(kind="estimate")
    names = {
        "accuracy": "true",
        "estimate": "our risk",
        "atc": "thresholded confidence",
        "confidence": "mean confidence",
    }
    guesses = guesses.merge(bounds, how="left").replace({"kind": names})
    guesses["set"] = guesses["set"].map(plain)
    return dots(guesses, row="set", value="share", hue="kind", shares=True, label="accuracy")


def noise_landings(shares: pd.DataFrame, titles: list[str]) -> Figure:
    """`shares` has a row for each class and a column for each kind of noise."""
    busiest = shares.loc[sorted(shares.max(axis=1).nlargest(MOST_INVOLVED).index)]
    matrix = busiest.rename(index=dict(enumerate(titles))).rename_axis(index=None).T
    return heat_maps({"": matrix}, spec=".0%", limits=(0, 1), label="share of the noise", hide_under=0.0051)


def _shares(counts: pd.DataFrame, column: str, classes: list[int], titles: list[str]) -> pd.DataFrame:
    matrix = counts.pivot_table(column, "label", "prediction", fill_value=0)
    shares = matrix.div(matrix.sum(axis=1), axis=0).reindex(classes, columns=classes, fill_value=0)
    return shares.rename(index=dict(enumerate(titles))).rename_axis(
        index="true class", columns="predicted class"
    )
