"""The paper's Tables II to VIII: our results laid out beside them, their slips, and how far the numbers agree."""

from html import escape
from typing import NamedTuple

import pandas as pd
from scipy import stats

from neuroprofile.data.dataset import Dataset
from neuroprofile.display import as_text
from neuroprofile.stats.by_class import threshold
from neuroprofile.stats.two_sample import AD_CAP, AD_FLOOR, WAVES
from neuroprofile.study.claims import NOT_APPLICABLE, across_classes, printed_tables

_LIKE = 2  # effects within this factor of each other count as of one size
SET_TITLES = {
    "train": "training images",
    "test": "test images",
    "noise": "noise",
    "rotation": "rotation failures",
    "rotation_bounded": "bounded rotation failures",
}
_QUESTIONS = {1: "What do the distributions of distances look like?", 2: "How do they differ?"}
_ANDERSON_BOUNDS = {AD_FLOOR: f"≤{AD_FLOOR}", AD_CAP: f"≥{AD_CAP}"}
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {"[": "{[}", "*": "{*}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "≤": r"$\le$", "≥": r"$\ge$"}


class Layout(NamedTuple):
    cells: pd.DataFrame
    caption: str

    def latex(self) -> str:
        """A table environment that needs only the booktabs package."""

        def escaped(text: str) -> str:
            return "".join(_LATEX.get(character, character) for character in text)

        safe = self.cells.astype(str).map(escaped).rename(columns=escaped)
        alignment = "l" + "r" * (safe.shape[1] - 1)
        return safe.to_latex(index=False, caption=escaped(self.caption), column_format=alignment)


class Layouts(dict[str, Layout]):
    """By the name of each one's file."""

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(x.caption)}</p>{x.cells.to_html(index=False)}" for x in self.values())

    def __repr__(self) -> str:
        return "\n\n".join(f"{each.caption}\n{each.cells.to_string(index=False)}" for each in self.values())


def distance_layouts(summary: pd.DataFrame, dataset: Dataset) -> Layouts:
    """Tables II to V, from `summarise`."""
    paper, layouts = printed_tables()[0], Layouts()
    for name, title in SET_TITLES.items():
        ours = _rows_of(summary, name)[["n", "mean", "std", "min", "max"]]
        table, theirs = as_text(ours.astype({"n": int}), ".1f"), _rows_of(paper, name)
        table.insert(0, "class", dataset.titles)
        caption = f"Distances of {title}, in nats."
        if dataset.is_paper_data and len(theirs):
            table = table.join(as_text(theirs[["n", "mean", "std"]], ".1f").add_prefix("paper "))
            caption = f"Table {theirs.table[0]}. {caption}"
        layouts[f"distances_{name}"] = Layout(table, caption)
    return layouts


def comparison_layouts(tests: pd.DataFrame, dataset: Dataset) -> Layouts:
    """Tables VI to VIII from `compare_sets`, each followed by the tests that the paper mentions and does not print."""
    paper, layouts = printed_tables()[1], Layouts()
    for name in tests["set"].unique():
        ours, theirs = _rows_of(tests, name), _rows_of(paper, name)
        table, ends = _printed_columns(ours), as_text(ours[["delta_low", "delta_high"]], ".3f")
        interval = (ends.delta_low + " to " + ends.delta_high).where(ours.delta_low.notna(), "-")
        table.insert(3, "95% interval", interval)
        table.insert(0, "class", dataset.titles)
        pair = f"Training images against {SET_TITLES[name]}"
        caption = f"{pair}: Epps-Singleton (ES) and Cliff's delta."
        if dataset.is_paper_data and len(theirs):
            table = table.join(_printed_columns(theirs).add_prefix("paper "))
            caption = f"Table {theirs.table[0]}. {caption}"
        layouts[f"effects_{name}"] = Layout(table, caption)
        others = _other_tests(ours, dataset.titles)
        layouts[f"tests_{name}"] = Layout(others, f"{pair}: corrections and other tests.")
    return layouts


def claim_layouts(claims: pd.DataFrame) -> Layouts:
    brief, columns = verdicts_side_by_side(claims), ["claim", "statement", "verdict", "bounded verdict"]
    asked = {n: Layout(brief.loc[brief.question == n, columns], words) for n, words in _QUESTIONS.items()}
    return Layouts({f"claims_{n}": layout for n, layout in asked.items()})


def verdicts_side_by_side(claims: pd.DataFrame) -> pd.DataFrame:
    """A row for each claim that applies, with a "bounded verdict" for those about rotation."""
    claims = claims[claims.verdict != NOT_APPLICABLE]
    is_bounded = claims["set"] == "rotation_bounded"
    main, bounded = claims[~is_bounded], claims[is_bounded].set_index("claim").verdict
    return main.assign(**{"bounded verdict": main.claim.map(bounded).fillna("")})


def _other_tests(ours: pd.DataFrame, titles: list[str]) -> pd.DataFrame:
    columns = {
        "n": ours.n_other,
        "valid ES p": ours.es_p_valid,
        "Bonferroni": ours.es_p_bonferroni,
        "Benjamini-Hochberg": ours.es_p_bh,
        "KS p": ours.ks_p,
        "AD p": ours.ad_p.map(lambda p: _ANDERSON_BOUNDS.get(p, p)),
        "rank-sum p": ours.ranksum_p,
        "Cohen's d": ours.cohens_d,
        "note": ours.note.fillna(""),
    }
    table = as_text(pd.DataFrame({"class": titles, **columns}), {"Cohen's d": ".2f"})
    return table if table.note.any() else table.drop(columns="note")


def _rows_of(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table[table["set"] == name].sort_values("class", ignore_index=True)


def _printed_columns(rows: pd.DataFrame) -> pd.DataFrame:
    names = {"es_statistic": "ES statistic", "es_p": "ES p", "cliffs_delta": "delta", "size": "size"}
    formats = {"ES statistic": ".1f", "ES p": ".2g", "delta": ".3f"}
    return as_text(rows[list(names)].rename(columns=names), formats)


def repaired_tests() -> pd.DataFrame:
    """Tables VI to VIII, with "p" worked out from the statistic where the printed one is impossible."""
    tests = printed_tables()[1].dropna(subset="es_p")
    return tests.assign(p=tests.es_p.where(tests.es_p <= 1, stats.chi2.sf(tests.es_statistic, WAVES)))


class NoiseEffect(NamedTuple):
    """In class `k`, which takes the largest `share` of the noise. Without the paper's, `replicates` is None."""

    k: int
    share: float
    mean: float
    train_mean: float
    threshold: float
    papers_mean: float
    replicates: bool | None


def noise_effect(distances: pd.DataFrame, *, is_paper_data: bool) -> NoiseEffect | None:
    """The effect is how far the mean distance of noise lies beyond that of training images."""
    noise = distances.prediction[distances["set"] == "noise"]
    k = int(noise.mode()[0])
    own = dict(list(distances[distances.prediction == k].dropna(subset="distance").groupby("set").distance))
    if not own.keys() >= {"noise", "train", "test"}:
        return None
    printed = printed_tables()[0].set_index(["class", "set"])["mean"]
    theirs = [printed[k, name] if is_paper_data else float("nan") for name in ("noise", "train")]
    ours = [own[name].mean() for name in ("noise", "train")]
    ratio = (ours[0] - ours[1]) / (theirs[0] - theirs[1])
    replicates = None if pd.isna(ratio) else bool(1 / _LIKE <= ratio <= _LIKE)
    share, limit = (noise == k).mean(), threshold(own["test"])
    return NoiseEffect(k, share, ours[0], ours[1], limit, theirs[0], replicates)


class Agreement(NamedTuple):
    within: int
    classes: int
    verdict: str


def has_papers(ranges: pd.DataFrame) -> pd.Series:
    """Whether each row of `delta_ranges` holds the paper's value, at the three decimals that both are shown with."""
    shown = ranges[["lowest", "highest", "paper"]].map(lambda value: round(float(value), 3))
    return shown.paper.between(shown.lowest, shown.highest)


def rotation_agreement(ranges: pd.DataFrame) -> Agreement:
    """In how many classes Table VIII's delta lies within one network's rows of `delta_ranges`."""
    within = has_papers(ranges[(ranges["set"] == "rotation") & (ranges.runs > 1)].dropna(subset="paper"))
    return Agreement(int(within.sum()), len(within), across_classes(within, "", "").verdict)
