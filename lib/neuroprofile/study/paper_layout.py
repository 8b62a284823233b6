"""Our results laid out as the paper's Tables II to VIII, beside the paper's own where there are any."""

import pandas as pd

from neuroprofile.study.shown import as_text

SET_TITLES = {
    "train": "training images",
    "test": "test images",
    "noise": "noise",
    "rotation": "rotation failures",
    "rotation_bounded": "bounded rotation failures",
}
_ANDERSON_BOUNDS = {0.001: "≤0.001", 0.25: "≥0.25"}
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


def distance_layout(
    summary: pd.DataFrame, name: str, titles: list[str], paper: pd.DataFrame | None
) -> pd.DataFrame:
    ours = _rows_of(summary, name)
    table = as_text(ours[["n", "mean", "std", "min", "max"]].astype({"n": int}), ".1f")
    table.insert(0, "class", titles)
    if paper is not None and len(theirs := _rows_of(paper, name)):
        table = table.join(as_text(theirs[["n", "mean", "std"]], ".1f").add_prefix("paper "))
    return table


def effect_layout(
    tests: pd.DataFrame, name: str, titles: list[str], paper: pd.DataFrame | None
) -> pd.DataFrame:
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


def other_tests_layout(tests: pd.DataFrame, name: str, titles: list[str]) -> pd.DataFrame:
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


def paper_number(paper: pd.DataFrame | None, name: str) -> str:
    """ "Table II. " and so on, for a set that the paper has a table of."""
    return (
        ""
        if paper is None
        else "".join(f"Table {number}. " for number in _rows_of(paper, name).table.unique())
    )


def latex(cells: pd.DataFrame, caption: str) -> str:
    """A table environment that needs only the booktabs package."""

    def escaped(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in text)

    safe = cells.astype(str).map(escaped).rename(columns=escaped)
    return safe.to_latex(
        index=False, caption=escaped(caption), column_format="l" + "r" * (cells.shape[1] - 1)
    )


def _rows_of(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table[table["set"] == name].sort_values("class", ignore_index=True)


def _printed_columns(rows: pd.DataFrame) -> pd.DataFrame:
    names = {"es_statistic": "ES statistic", "es_p": "ES p", "cliffs_delta": "delta", "size": "size"}
    return as_text(
        rows[list(names)].rename(columns=names), {"ES statistic": ".1f", "ES p": ".2g", "delta": ".3f"}
    )
