"""Our results in the layout of the paper's Tables II to VIII, for the notebooks, the report and LaTeX.

On Fashion-MNIST, each table also has the paper's own numbers, in columns whose names start with "paper".
"""

from collections.abc import Mapping
from html import escape
from typing import NamedTuple

import pandas as pd
from scipy import stats

from neuroprofile.data.dataset import Dataset
from neuroprofile.display import as_text
from neuroprofile.stats.two_sample import AD_CAP, AD_FLOOR, WAVES
from neuroprofile.study.claims import NOT_APPLICABLE, printed_tables

SET_TITLES = {
    "train": "training images",
    "test": "test images",
    "noise": "noise images",
    "rotation": "rotation failures",
    "rotation_bounded": "small-rotation failures",
}
_RESEARCH_QUESTIONS = {
    1: "Verdicts on the paper's first research question: what are the distributions of the distances?",
    2: "Verdicts on the paper's second research question: how do the distributions differ?",
}
_OTHER_TESTS = (
    "p-values of further tests, and Cohen's d. The Epps-Singleton (ES) p-value comes from a permutation test where "
    "a set is small. The next two columns correct it for the number of classes. KS is the Kolmogorov-Smirnov test, "
    "and AD the Anderson-Darling test."
)
# SciPy clips the p-value of the Anderson-Darling test, so these two values are shown as bounds.
_CLIPPED_P_VALUES = {AD_FLOOR: f"≤{AD_FLOOR}", AD_CAP: f"≥{AD_CAP}"}
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        # At the start of a row, these two would be read as an argument of the line break before it.
        "[": "{[}",
        "*": "{*}",
    }
)


class CaptionedTable(NamedTuple):
    """A table that is ready to show: its numbers are already formatted as text."""

    cells: pd.DataFrame
    caption: str

    def latex(self, label: str | None = None) -> str:
        """A LaTeX table environment, which needs only the booktabs package. `label` is for references to it."""
        cells = self.cells.astype(str).map(_escape_latex).rename(columns=_escape_latex)
        alignment = "l" + "r" * (cells.shape[1] - 1)
        caption = _escape_latex(self.caption)
        return cells.to_latex(index=False, caption=caption, label=label, column_format=alignment)


class CaptionedTables(dict[str, CaptionedTable]):
    """Several tables, each under the name of its file. A notebook shows them one below the other."""

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>{escape(caption)}</p>{cells.to_html(index=False)}" for cells, caption in self.values()
        )

    def __repr__(self) -> str:
        return "\n\n".join(f"{caption}\n{cells.to_string(index=False)}" for cells, caption in self.values())


def distance_summary_tables(
    summary: pd.DataFrame, dataset: Dataset | None = None, *, set_titles: Mapping[str, str] = SET_TITLES
) -> CaptionedTables:
    """Tables II to V: the distances of each set of inputs, by class.

    Args:
        summary: The table of `summarise`.
        dataset: That of a run. Without it, the classes have the table's names, and the paper's numbers are left out.
        set_titles: The sets to show, each with its name in a caption.
    """
    printed = printed_tables().distances
    tables = CaptionedTables()
    for set_name, title in set_titles.items():
        ours = _rows_of_set(summary, set_name)
        cells = as_text(ours[["n", "mean", "std", "min", "max"]].astype({"n": int}), ".1f")
        cells.insert(0, "class", dataset.titles if dataset else ours.class_name)
        caption = f"Distances of {title} by predicted class, in nats: count (n), mean, standard deviation and range."

        paper = _rows_of_set(printed, set_name)
        if dataset and dataset.is_paper_data and len(paper):
            paper_cells = as_text(paper[["n", "mean", "std"]], ".1f")
            cells = cells.join(paper_cells.add_prefix("paper "))
            caption = _beside_paper(caption, paper.table[0])
        tables[f"distances_{set_name}"] = CaptionedTable(cells, caption)
    return tables


def comparison_tables(
    tests: pd.DataFrame, dataset: Dataset | None = None, *, set_titles: Mapping[str, str] = SET_TITLES
) -> CaptionedTables:
    """Tables VI to VIII: each set against the training inputs, by class. `tests` is the table of `compare_sets`.

    Each is followed by a table of the tests that the paper mentions but does not print. The other arguments are as for
    `distance_summary_tables`.
    """
    printed = printed_tables().tests
    tables = CaptionedTables()
    for set_name in tests["set"].unique():
        ours = _rows_of_set(tests, set_name)
        ends = as_text(ours[["delta_low", "delta_high"]], "z.3f")
        interval = ends.delta_low + " to " + ends.delta_high
        cells = _columns_in_paper(ours)
        cells.insert(3, "95% interval", interval.where(ours.delta_low.notna(), "-"))
        class_titles = dataset.titles if dataset else ours.class_name.tolist()
        cells.insert(0, "class", class_titles)
        comparison = f"{set_titles['train'].capitalize()} against {set_titles[set_name]}"
        caption = f"{comparison}: the Epps-Singleton (ES) test, and Cliff's delta with its 95% interval."

        paper = _rows_of_set(printed, set_name)
        if dataset and dataset.is_paper_data and len(paper):
            cells = cells.join(_columns_in_paper(paper).add_prefix("paper "))
            caption = _beside_paper(caption, paper.table[0])
        tables[f"effects_{set_name}"] = CaptionedTable(cells, caption)

        other_tests = _other_tests(ours, class_titles)
        tables[f"tests_{set_name}"] = CaptionedTable(other_tests, f"{comparison}: {_OTHER_TESTS}")
    return tables


def verdict_tables(claims: pd.DataFrame) -> CaptionedTables:
    """The verdicts of `judge_claims`, in one table for each of the paper's two research questions."""
    verdicts = verdicts_side_by_side(claims)
    tables = CaptionedTables()
    for number, question in _RESEARCH_QUESTIONS.items():
        cells = verdicts.loc[
            verdicts.question == number, ["claim", "statement", "verdict", "bounded verdict"]
        ]
        cells = cells.rename(columns={"bounded verdict": "small-rotation verdict"})
        tables[f"claims_{number}"] = CaptionedTable(cells, question)
    return tables


def verdicts_side_by_side(claims: pd.DataFrame) -> pd.DataFrame:
    """The table of `judge_claims`, with one row for each claim that applies to the data.

    A claim about rotation is judged twice. Its verdict on small rotations moves to the column "bounded verdict".
    """
    claims = claims[claims.verdict != NOT_APPLICABLE]
    is_bounded = claims["set"] == "rotation_bounded"
    bounded_verdicts = claims[is_bounded].set_index("claim").verdict
    table = claims[~is_bounded].copy()
    table["bounded verdict"] = table.claim.map(bounded_verdicts).fillna("")
    return table


def corrected_printed_tests() -> pd.DataFrame:
    """The paper's Tables VI to VIII, with a column "p" that corrects any printed p-value above 1.

    The correction comes from the printed Epps-Singleton statistic, which is chi-square under the null hypothesis.
    """
    tests = printed_tables().tests.dropna(subset="es_p")
    recomputed = stats.chi2.sf(tests.es_statistic, df=WAVES)
    return tests.assign(p=tests.es_p.where(tests.es_p <= 1, recomputed))


def _beside_paper(caption: str, numeral: str) -> str:
    """The caption of a table that also has the numbers of the paper's table with this Roman numeral."""
    return f"Our version of the paper's Table {numeral}, with the paper's values on the right. {caption}"


def _rows_of_set(table: pd.DataFrame, set_name: str) -> pd.DataFrame:
    """One set's rows, in the order of the classes."""
    return table[table["set"] == set_name].sort_values("class", ignore_index=True)


def _columns_in_paper(tests: pd.DataFrame) -> pd.DataFrame:
    """The columns that Tables VI to VIII have, as text."""
    headings = {
        "es_statistic": "ES statistic",
        "es_p": "ES p",
        "cliffs_delta": "delta",
        "size": "effect size",
    }
    formats = {"ES statistic": ".1f", "ES p": ".2g", "delta": "z.3f"}
    return as_text(tests[list(headings)].rename(columns=headings), formats)


def _other_tests(tests: pd.DataFrame, class_titles: list[str]) -> pd.DataFrame:
    """The corrected p-values and the other two-sample tests of one set, as text."""
    columns = {
        "class": class_titles,
        "n": tests.n_other,
        "small-sample ES p": tests.es_p_valid,
        "Bonferroni p": tests.es_p_bonferroni,
        "Benjamini-Hochberg p": tests.es_p_bh,
        "KS p": tests.ks_p,
        "AD p": [_CLIPPED_P_VALUES.get(p, p) for p in tests.ad_p],
        "rank-sum p": tests.ranksum_p,
        "Cohen's d": tests.cohens_d,
    }
    notes = tests.note.fillna("")
    if notes.any():
        columns["note"] = notes
    return as_text(pd.DataFrame(columns), {"Cohen's d": "z.2f"})


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)
