"""Our results laid out as the paper's Tables II to VIII, beside the paper's own where there are any."""

from html import escape
from typing import NamedTuple

import pandas as pd

from neuroprofile.data.dataset import Dataset
from neuroprofile.paper.evidence import printed_tables
from neuroprofile.paper.verdicts import NOT_APPLICABLE
from neuroprofile.stats.two_sample import AD_CAP, AD_FLOOR
from neuroprofile.wording import as_text

SET_TITLES = {
    "train": "training images",
    "test": "test images",
    "noise": "noise",
    "rotation": "rotation failures",
    "rotation_bounded": "bounded rotation failures",
}
_QUESTIONS = {1: "What do the distributions of distances look like?", 2: "How do they differ?"}
_ANDERSON_BOUNDS = {AD_FLOOR: f"≤{AD_FLOOR}", AD_CAP: f"≥{AD_CAP}"}
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "≤": r"$\le$",
    "≥": r"$\ge$",
}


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
        return "".join(
            f"<p>{escape(each.caption)}</p>{each.cells.to_html(index=False)}" for each in self.values()
        )

    def __repr__(self) -> str:
        return "\n\n".join(f"{each.caption}\n{each.cells.to_string(index=False)}" for each in self.values())


def distance_layouts(summary: pd.DataFrame, dataset: Dataset) -> Layouts:
    paper = printed_tables()[0] if dataset.is_paper_data else None
    return Layouts(
        {
            f"distances_{name}": Layout(
                _distances(summary, name, dataset.titles, paper),
                f"{_number(paper, name)}Distances of {title}, in nats.",
            )
            for name, title in SET_TITLES.items()
        }
    )


def comparison_layouts(tests: pd.DataFrame, dataset: Dataset) -> Layouts:
    paper, layouts = printed_tables()[1] if dataset.is_paper_data else None, Layouts()
    for name in tests["set"].unique():
        pair = f"Training images against {SET_TITLES[name]}"
        layouts[f"effects_{name}"] = Layout(
            _effects(tests, name, dataset.titles, paper),
            f"{_number(paper, name)}{pair}: Epps-Singleton (ES) and Cliff's delta.",
        )
        layouts[f"tests_{name}"] = Layout(
            _other_tests(tests, name, dataset.titles), f"{pair}: corrections and other tests."
        )
    return layouts


def claim_layouts(claims: pd.DataFrame) -> Layouts:
    brief, columns = verdicts_side_by_side(claims), ["claim", "statement", "verdict", "bounded verdict"]
    return Layouts(
        {
            f"claims_{number}": Layout(brief.loc[brief.question == number, columns], question)
            for number, question in _QUESTIONS.items()
        }
    )


def verdicts_side_by_side(claims: pd.DataFrame) -> pd.DataFrame:
    """A row for each claim that applies, with a "bounded verdict" for those about rotation."""
    claims = claims[claims.verdict != NOT_APPLICABLE]
    is_bounded = claims["set"] == "rotation_bounded"
    main, bounded = claims[~is_bounded], claims[is_bounded].set_index("claim").verdict
    return main.assign(**{"bounded verdict": main.claim.map(bounded).fillna("")})


def _distances(
    summary: pd.DataFrame, name: str, titles: list[str], paper: pd.DataFrame | None
) -> pd.DataFrame:
    ours = _rows_of(summary, name)
    table = as_text(ours[["n", "mean", "std", "min", "max"]].astype({"n": int}), ".1f")
    table.insert(0, "class", titles)
    if paper is not None and len(theirs := _rows_of(paper, name)):
        table = table.join(as_text(theirs[["n", "mean", "std"]], ".1f").add_prefix("paper "))
    return table


def _effects(tests: pd.DataFrame, name: str, titles: list[str], paper: pd.DataFrame | None) -> pd.DataFrame:
    """Epps-Singleton and Cliff's delta, the columns that the paper prints."""
    ours = _rows_of(tests, name)
    table = _printed_columns(ours)
    bounds = as_text(ours[["delta_low", "delta_high"]], ".3f")
    table.insert(
        3, "95% interval", (bounds.delta_low + " to " + bounds.delta_high).where(ours.delta_low.notna(), "-")
    )
    table.insert(0, "class", titles)
    if paper is not None and len(theirs := _rows_of(paper, name)):
        table = table.join(_printed_columns(theirs).add_prefix("paper "))
    return table


def _other_tests(tests: pd.DataFrame, name: str, titles: list[str]) -> pd.DataFrame:
    """The tests and corrections that the paper mentions and does not print."""
    ours = _rows_of(tests, name)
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


def _number(paper: pd.DataFrame | None, name: str) -> str:
    """ "Table II. " and so on, for a set that the paper has a table of."""
    return (
        ""
        if paper is None
        else "".join(f"Table {number}. " for number in _rows_of(paper, name).table.unique())
    )


def _rows_of(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table[table["set"] == name].sort_values("class", ignore_index=True)


def _printed_columns(rows: pd.DataFrame) -> pd.DataFrame:
    names = {"es_statistic": "ES statistic", "es_p": "ES p", "cliffs_delta": "delta", "size": "size"}
    return as_text(
        rows[list(names)].rename(columns=names), {"ES statistic": ".1f", "ES p": ".2g", "delta": ".3f"}
    )
