"""General charts: lines, dots with intervals, histograms and heat maps."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import norm

from neuroprofile.arrays import evenly
from neuroprofile.display import BLUE, FAINT, GREY, INK, RED, SET_STYLES, SKY, log_edges, short
from neuroprofile.report.theme import (
    COLOURS,
    DASHES,
    MARKERS,
    WIDTH,
    legend_above,
    panels,
    plain,
    plain_log_ticks,
    unless_empty,
)
from neuroprofile.stats.effect_sizes import SIZE_LIMITS

# Beyond this many rows, a chart shows an even selection and leaves the rest to its table.
MOST_ROWS = 120


def lines(
    table: pd.DataFrame,
    *,
    x: str,
    y: str,
    panel: str,
    hue: str,
    shares: bool = False,
    faint: str | None = None,
    label: str | None = None,
) -> Figure:
    """A line per `hue` in each `panel`. With `faint`, that hue is a thin line for each value of column "unit"."""
    groups = _groups(table, panel)
    figure, axes = panels(len(groups), 4 if len(groups) > 6 else 3, 2.4, sharey=shares)
    order = [name for name in table[hue].unique() if name != faint]
    for ax, (title, rows) in zip(axes, groups, strict=True):
        for name, line in _groups(rows, hue):
            if name == faint:
                for _, unit in _groups(line, "unit"):
                    ax.plot(unit[x], unit[y], color=FAINT, linewidth=0.7, label=name, zorder=1)
            else:
                style = order.index(name)
                ax.plot(line[x], line[y], DASHES[style % 4], color=COLOURS[style], linewidth=1.8, label=name)
        ax.set(title=title, xlabel=textwrap.fill(rows["x_label"].iloc[0], 20) if "x_label" in rows else x)
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=pd.api.types.is_integer_dtype(rows[x])))
        if shares:
            ax.set_ylim(0, 1.02)
            ax.yaxis.set_major_formatter(PercentFormatter(1))
    if shares:
        figure.supylabel(label or y, fontsize="medium")
    legend_above(figure, axes)
    return figure


def dots(
    table: pd.DataFrame,
    *,
    row: str,
    value: str,
    hue: str,
    panel: str | None = None,
    marks: Sequence[float] = (),
    shares: bool = False,
    label: str | None = None,
) -> Figure:
    """A dot per `hue` on each `row`, with a bar where there are columns "low" and "high"."""
    names, order = evenly(table[row].unique(), MOST_ROWS), list(table[hue].unique())
    groups = _groups(table, panel) if panel and len(table) else [("", table)]
    row_height = 0.16 if len(names) > 30 else 0.2 + 0.035 * len(order)
    figure, axes = panels(len(groups), 4, 0.7 + row_height * len(names), sharey=True, sharex=True)
    for ax, (title, rows) in zip(axes, groups, strict=True):
        for name, points in _groups(rows[rows[row].isin(names)], hue):
            style = order.index(name)
            y = points[row].map(names.index).to_numpy(float) + (style - (len(order) - 1) / 2) * 0.6 / len(
                order
            )
            ax.plot(points[value], y, MARKERS[style], color=COLOURS[style], markersize=4.5, label=name)
            if "low" in points:
                ax.hlines(y, points["low"], points["high"], color=COLOURS[style], linewidth=1.1)
        for mark in marks:
            ax.axvline(mark, color=FAINT, linewidth=0.8, zorder=0)
        for stripe in range(0, len(names), 2):
            ax.axhspan(stripe - 0.5, stripe + 0.5, color="#f4f4f4", linewidth=0, zorder=-1)
        ax.set(title=title, ylim=(max(1, len(names)) - 0.5, -0.5))
        if shares:
            ax.xaxis.set_major_formatter(PercentFormatter(1))
    axes[0].set_yticks(range(len(names)), [short(name, 34) for name in names])
    figure.supxlabel(label or value, fontsize="medium")
    legend_above(figure, axes)
    return figure


def histograms(table: pd.DataFrame, *, value: str, panel: str, label: str) -> Figure:
    """A histogram of `value` in each `panel`. With a column "step", the bins are centred on its multiples."""
    groups = _groups(table, panel)
    figure, axes = panels(len(groups), 3, 2.2)
    for ax, (title, rows) in zip(axes, groups, strict=True):
        values = rows[value].dropna()
        bins: Any = 30
        if "step" in rows and len(values):
            width = rows["step"].iloc[0]
            bins = np.arange(values.min() - width / 2, values.max() + width, width)
        ax.stairs(*np.histogram(values, bins), fill=True, color=BLUE)
        ax.set_title(title)
    figure.supxlabel(label, fontsize="medium")
    figure.supylabel("images", fontsize="medium")
    return figure


def heat_maps(
    matrices: dict[str, pd.DataFrame],
    *,
    spec: str,
    limits: tuple[float, float],
    label: str,
    hide_under: float = -np.inf,
) -> Figure:
    """Matrices with the same rows, side by side. Cells carry their value, in format `spec`, while that fits."""
    first = next(iter(matrices.values()))
    columns = min(len(matrices), 2)
    height = float(np.clip(0.27 * len(first) + 1.1, 2.2, WIDTH / columns))
    figure, axes = panels(len(matrices), columns, height, sharey=True)
    for ax, (title, matrix) in zip(axes, matrices.items(), strict=True):
        values = matrix.to_numpy(float)
        picture = ax.imshow(
            values, cmap="Blues", vmin=limits[0], vmax=limits[1], aspect="auto", interpolation="none"
        )
        across, down = (
            evenly(range(values.shape[1]), 24 // columns),
            evenly(range(len(values)), 40 // columns),
        )
        ax.set_xticks(
            across,
            [short(matrix.columns[j], 26 if columns == 1 else 20) for j in across],
            rotation=40,
            ha="right",
            rotation_mode="anchor",
        )
        ax.set_yticks(down, [short(matrix.index[i], 30) for i in down])
        ax.set(title=title, xlabel=matrix.columns.name or "", ylabel=matrix.index.name or "")
        ax.tick_params(length=0)
        if values.shape[1] <= 24 // columns and len(values) <= 30:
            for i, j, value in _cells(values, hide_under):
                dark = value > np.interp(0.6, (0, 1), limits)
                text = ax.text(
                    j,
                    i,
                    format(value, spec),
                    ha="center",
                    va="center",
                    size=8.5,
                    color="white" if dark else INK,
                )
                text.set_in_layout(False)
    figure.colorbar(
        picture, ax=axes, label=label, shrink=min(0.7, 5 / figure.get_figheight()), aspect=30, pad=0.02
    )
    return figure


def _cells(values: np.ndarray, at_least: float) -> Iterator[tuple[int, int, float]]:
    return ((i, j, value) for (i, j), value in np.ndenumerate(values) if value >= at_least)


def _groups(table: pd.DataFrame, column: str) -> list[tuple[Any, pd.DataFrame]]:
    return list(table.groupby(column, sort=False))


MOST_CLASSES = 15
DELTA_MARKS = (0, -SIZE_LIMITS["medium"])  # no effect, and a large one


def class_panels(distances: pd.DataFrame, titles: Mapping[int, str], sets: Sequence[str]) -> Figure:
    """The paper's Figure 2: a panel for each class in `titles`, and a curve for each set."""
    figure, axes = panels(len(titles), 5 if len(titles) > 4 else 4, 2.1, sharex=True)
    shown = distances[distances.prediction.isin(titles) & distances["set"].isin(sets)]
    edges = log_edges(shown.distance)
    for ax, (k, title) in zip(axes, titles.items(), strict=True):
        _draw_sets(ax, shown[shown.prediction == k], sets, edges)
        ax.set_title(short(title, 18))
    figure.supxlabel("distance (nats, log scale)", fontsize="medium")
    figure.supylabel("images, scaled to each curve's peak", fontsize="medium")
    legend_above(figure, axes)
    return figure


def _draw_sets(ax: Any, distances: pd.DataFrame, sets: Sequence[str], edges: np.ndarray) -> None:
    """Curves for sets of at least 20 images; ticks along the bottom for smaller ones."""
    for name in sets:
        values = distances.distance[distances["set"] == name].dropna().clip(edges[0], edges[-1])
        colour, dashes = SET_STYLES[name]
        if len(values) >= 20:
            counts = np.histogram(values, edges)[0]
            x, y = np.sqrt(edges[:-1] * edges[1:]), counts / counts.max()
            if name == "train":
                ax.fill_between(x, y, color=colour, alpha=0.3, linewidth=0, label=name)
            else:
                ax.plot(x, y, dashes, color=colour, linewidth=1.5, label=name)
        elif len(values):
            ax.plot(
                values, np.full(len(values), 0.05), "|", color=colour, markersize=7, label=f"{name} (few)"
            )
    ax.set(xscale="log", xlim=edges[[0, -1]], ylim=(0, 1.08), yticks=[])
    plain_log_ticks(ax.xaxis)
    ax.set_xticks(_round_ticks(edges[0], edges[-1]))


def relative_ridges(relative: pd.DataFrame, titles: Mapping[str, str]) -> Figure:
    """A ridge for each set in a table from `relative_distances`. It is narrow, so that a phone can show it whole."""
    figure, axes = panels(len(titles), 1, 0.72, width=4.8, sharex=True)
    edges = log_edges(pd.concat([relative.ratio, pd.Series([0.5, 2.0])]), 70)
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        rows = relative[relative["set"] == name]
        values = rows.ratio.dropna()
        counts = np.histogram(values.clip(edges[0], edges[-1]), edges)[0]
        ax.stairs(counts / max(1, counts.max()), edges, fill=True, color=SET_STYLES[name][0], alpha=0.85)
        ax.axvline(1, color=INK, linewidth=1, linestyle="--")
        ax.set(xscale="log", xlim=edges[[0, -1]], ylim=(0, 1.1), yticks=[])
        ax.spines["left"].set_visible(False)
        share = f"{rows.passes.mean():.0%} pass as ordinary" if len(values) else "no images"
        ax.set_title(f"{title}: {share}", loc="left", size=11.5, pad=3)
        ax.tick_params(labelsize=11)
        plain_log_ticks(ax.xaxis, dense=edges[-1] / edges[0] < 100)
    axes[-1].set_xlabel("distance ÷ the threshold (log scale)", size=11)
    return figure


def deltas(ours: pd.DataFrame, papers: pd.DataFrame | None) -> Figure:
    """Cliff's delta by "class" and "set", with our intervals, and beside the paper's if there are any."""
    table = ours.assign(origin="ours", low=ours.delta_low, high=ours.delta_high)
    table = table if papers is None else pd.concat([table, papers.assign(origin="paper")])
    return dots(
        table.assign(set=table["set"].map(plain)),
        row="class",
        value="cliffs_delta",
        hue="origin",
        panel="set",
        marks=DELTA_MARKS,
        label="Cliff's delta",
    )


def shares_inside(inside: pd.DataFrame) -> Figure:
    """A table from `share_inside`."""
    rules = {
        "inside_train_range": "inside the training range",
        "under_test_p95": "under the test images' 95th percentile",
    }
    long = (
        inside.assign(set=inside["set"].map(plain))
        .rename(columns=rules)
        .melt(["set", "class"], list(rules.values()), "rule", "share of failures")
    )
    return dots(long, row="class", value="share of failures", hue="rule", panel="set", shares=True)


def _round_ticks(low: float, high: float) -> list[float]:
    """Up to three round values, which is all that a narrow panel has room for."""
    powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.log10(high) + 1)
    for multiples in ((1, 2, 5), (1, 3), (1,)):
        if len(ticks := [t for t in np.outer(powers, multiples).ravel() if low <= t <= high]) <= 3:
            break
    return ticks or [round(float(np.sqrt(low * high)), 1)]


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


def against_normal(activations: pd.DataFrame) -> Figure:
    """Each neuron's histogram, under the normal curve of the same mean and standard deviation."""
    figure, axes = panels(activations.shape[1], 4, 2.0)
    for ax, (neuron, values) in zip(axes, activations.items(), strict=True):
        counts, edges = np.histogram(values.astype(float), 30)
        ax.stairs(counts, edges, fill=True, color=BLUE, label="observed")
        if spread := values.std(ddof=0):
            x = np.linspace(min(edges[0], values.mean() - 2 * spread), edges[-1], 200)
            expected = norm.pdf(x, values.mean(), spread) * len(values) * (edges[1] - edges[0])
            ax.plot(x, expected, "--", color=RED, label="normal curve")
        ax.set(title=f"neuron {neuron}", xlabel="activation")
    figure.supylabel("images", fontsize="medium")
    legend_above(figure, axes)
    return figure


def neuron_bins(histograms: Mapping[str, pd.DataFrame]) -> Figure:
    """A titled panel for each table from `ProfileModel.histogram`."""
    figure, axes = panels(len(histograms), 4, 2.0)
    for ax, (title, bins) in zip(axes, histograms.items(), strict=True):
        if len(wide := bins[bins.right > bins.left]):
            widths = wide.right - wide.left
            ax.bar(wide.left, wide.probability, widths, align="edge", color=SKY, linewidth=0.5, label="bins")
        # A bin that holds one exact value has no width to draw.
        if len(exact := bins[bins.right == bins.left]):
            ax.vlines(exact.left, 0, exact.probability, color=BLUE, linewidth=4, label="one exact value")
        ax.set(title=short(title, 30), xlabel="activation", ylim=(0, None))
    figure.supylabel("probability", fontsize="medium")
    legend_above(figure, axes)
    return figure


def sparsity(neurons: pd.DataFrame) -> Figure:
    """The shares in a table from `describe_neurons`."""
    shares = {
        "activations that are zero": neurons.zero_share,
        "neurons that never vary": neurons.constant / neurons.neurons,
        "varying neurons that are not normal": neurons.non_normal_share,
    }
    long = neurons[["class"]].assign(**shares).melt("class", value_name="share")
    return dots(long, row="class", value="share", hue="variable", shares=True)


@unless_empty
def explained_neurons(explanation: pd.DataFrame) -> Figure:
    """A panel for each neuron of `Monitor.explain`."""
    groups = list(explanation.groupby("neuron", sort=False))
    figure, axes = panels(len(groups), 4, 2.3, sharey=True)
    for ax, (_, bins) in zip(axes, groups, strict=True):
        _draw_explanation(ax, bins)
    axes[0].set_ylabel("probability")
    legend_above(figure, axes)
    return figure


def _draw_explanation(ax: Any, bins: pd.DataFrame) -> None:
    """One bar a bin, equally wide: the bins hold equal shares of all classes, so their widths vary a lot."""
    places, first = np.arange(len(bins)), bins.iloc[0]
    ax.bar(places, bins.probability, 0.9, color=SKY, linewidth=0, label="predicted class")
    ax.plot(places, bins.group_probability, "o", color=BLUE, markersize=3.5, label="its nearest group")
    ax.axvline(places[bins.in_bin.to_numpy()][0], color=RED, linestyle="--", label="this input")
    ax.set_xticks([0, 2, len(bins) - 1], ["rest", "low", "high"])
    ax.set(title=f"neuron {first.neuron}: {first.contribution:+.2f}", ylim=(0, 1.04))


MOST_GROUPS = 8
_VERDICT_STYLES: dict[str, dict[str, Any]] = {
    "holds": {"facecolor": BLUE, "edgecolor": "white"},
    "partly": {"facecolor": SKY, "edgecolor": "white", "hatch": "////"},
    "fails": {"facecolor": "white", "edgecolor": RED, "hatch": "xxxx"},
}


@unless_empty
def verdict_bars(counts: pd.DataFrame) -> Figure:
    """For each claim and group, a bar that divides its `judged` runs into `holds`, `partly` and `fails`."""
    bounded = np.where(counts["set"] == "rotation_bounded", " (small turns)", "")
    counts = counts.assign(title=counts.claim.astype(str) + ". " + counts.statement + bounded)
    titles, groups = list(counts["title"].unique()), evenly(counts["group"].unique(), MOST_GROUPS)
    figure, axes = panels(len(groups), MOST_GROUPS, 0.6 + 0.33 * len(titles), sharey=True)
    for ax, group in zip(axes, groups, strict=True):
        rows = counts[(counts["group"] == group) & (counts["judged"] > 0)]
        y, left = rows["title"].map(titles.index).to_numpy(float), np.zeros(len(rows))
        for verdict, style in _VERDICT_STYLES.items():
            share = (rows[verdict] / rows["judged"]).to_numpy(float)
            ax.barh(y[share > 0], share[share > 0], 0.62, left[share > 0], linewidth=0.6, **style)
            left += share
        for height, holds, judged in zip(y, rows["holds"], rows["judged"], strict=True):
            ax.text(1.06, height, f"{holds}/{judged}", va="center", size=8.5, color=INK)
        ax.set(xlim=(0, 1.55), ylim=(len(titles) - 0.5, -0.5), xticks=[])
        ax.set_title(textwrap.fill(short(group, 40), 13, break_on_hyphens=False), loc="left", size=8.5)
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
    axes[0].set_yticks(range(len(titles)), [textwrap.fill(title, 44) for title in titles], size=8.5)
    handles = [Patch(label=verdict, **style) for verdict, style in _VERDICT_STYLES.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles))
    return figure


def delta_dots(deltas: pd.DataFrame, ranges: pd.DataFrame) -> Figure:
    """A dot per run for each `class` and `set`, styled by `network`, with a stroke where `ranges` has the paper's."""
    points = deltas[deltas.network.isin(evenly(deltas.network.unique(), MOST_GROUPS))]
    points, paper = points.sort_values("class", kind="stable"), ranges.dropna(subset="paper")
    figure = dots(
        points,
        row="class_name",
        value="cliffs_delta",
        hue="network",
        panel="set",
        marks=DELTA_MARKS,
        label="Cliff's delta",
    )
    if paper.empty:
        return figure
    names = evenly(points["class_name"].unique(), MOST_ROWS)
    for ax in figure.axes:
        marks = paper[(paper["set"] == ax.get_title()) & paper["class_name"].isin(names)]
        y = marks["class_name"].map(names.index)
        ax.plot(marks["paper"], y, "|", color=INK, markersize=22, markeredgewidth=1.6, label="the paper")
    figure.legends.clear()
    legend_above(figure, figure.axes)
    return figure


@unless_empty
def margin_dots(margins: pd.DataFrame) -> Figure:
    """Rows of a table from `monitor_margins`."""
    ours = margins.get("ours", pd.Series("monitor", margins.index))
    points = margins.assign(
        run=margins.group + ", seed " + margins.seed.astype(str),
        against=(ours.map(plain) + "\nagainst " + margins.against).str.removeprefix("our "),
        low=margins.difference_low,
        high=margins.difference_high,
    )
    label = "the monitor's mean AUROC minus its rival's"
    return dots(points, row="run", value="difference", hue="against", marks=(0,), label=label)


class _Box(NamedTuple):
    place: tuple[float, float]  # column and height
    title: str
    parent: str | None = None
    step: str = ""


def derived_map(sizes: Mapping[str, int], *, correct_only: bool) -> Figure:
    """`sizes` counts the images of each set, and of the two splits as "all train" and "all test"."""
    kept = "keep the correct" if correct_only else "keep all"
    boxes = {
        "all train": _Box((0, 1.5), "train split"),
        "all test": _Box((0, 3), "test split"),
        "generator": _Box((0, 0), "random\npixels"),
        "test": _Box((2, 3), "test", "all test", kept),
        "train": _Box((1, 1.5), "train", "all train", kept),
        "rotation": _Box((2, 2), "rotation", "train", "turn until wrong"),
        "rotation_bounded": _Box((2, 1), "small rotation", "train", "turn a little, keep the wrong"),
        "noise": _Box((2, 0), "noise", "generator", "count every answer as wrong"),
    }
    figure = Figure(figsize=(WIDTH, 3.7))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(-0.3, 2.38), ylim=(-0.45, 3.45))
    ax.set_axis_off()
    drawn = {}
    for name, box in boxes.items():
        compared = name in SET_STYLES
        frame = {
            "boxstyle": "round,pad=0.55",
            "facecolor": "white" if compared else "#f0f0f0",
            "edgecolor": SET_STYLES[name][0] if compared else "none",
            "linewidth": 2,
        }
        text = box.title + (f"\n{sizes[name]:,}" if name in sizes else "")
        drawn[name] = ax.text(*box.place, text, ha="center", va="center", bbox=frame, color=INK)
    for name, box in boxes.items():
        if box.parent is None:
            continue
        start, end = boxes[box.parent].place, box.place
        ends = {"patchA": drawn[box.parent].get_bbox_patch(), "patchB": drawn[name].get_bbox_patch()}
        ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": GREY, "shrinkB": 4, **ends})
        x, y, falling = (start[0] + end[0]) / 2, (start[1] + end[1]) / 2, end[1] < start[1]
        lift = 0.05 if end[1] == start[1] else 0.14
        ax.text(
            x - lift / 2,
            y - lift if falling else y + lift,
            box.step,
            ha="center",
            va="top" if falling else "bottom",
            size=9,
        )
    return figure
