"""Places where the paper's text and tables disagree, worked out from the tables."""

import pandas as pd
from scipy import stats

from neuroprofile.paper.evidence import printed_tables
from neuroprofile.stats.permutation import WAVES

PAPER_ALPHA = 0.005
CLASS_CALLED_INDISTINGUISHABLE = 5


def list_slips() -> pd.DataFrame:
    """A short plain-text account of each, in the column "slip"."""
    paper_distances, paper_tests = printed_tables()
    tests = paper_tests.dropna(subset="es_p")
    tests = tests.assign(
        p=tests["es_p"].where(tests["es_p"] <= 1, stats.chi2.sf(tests["es_statistic"], WAVES))
    )
    accounts = [
        *_impossible_p_values(tests),
        _small_p_values_called_large(tests[tests["set"] == "test"]),
        _difference_called_absent(tests[tests["set"] == "rotation"]),
        *_repeated_deviations(paper_distances.dropna(subset="std")),
        _effect_sizes_misdescribed(tests),
    ]
    return pd.DataFrame({"slip": accounts})


def _impossible_p_values(tests: pd.DataFrame) -> list[str]:
    return [
        f"No p-value can exceed 1, yet Table {row['table']} has {row['es_p']:g} for class {row['class']}. "
        f"The statistic beside it, {row['es_statistic']:g} with {WAVES} degrees of freedom, implies "
        f"{row['p']:.1e}, so an exponent seems to have been lost."
        for _, row in tests[tests["es_p"] > 1].iterrows()
    ]


def _small_p_values_called_large(tests: pd.DataFrame) -> str:
    return (
        f"The p-values of train against test are described as fairly high, although "
        f"{(tests['p'] < PAPER_ALPHA).sum()} of the {len(tests)} in Table {tests['table'].iloc[0]} are under "
        f"the paper's threshold of {PAPER_ALPHA}, once any misprint is repaired."
    )


def _difference_called_absent(tests: pd.DataFrame) -> str:
    row = tests.set_index("class").loc[CLASS_CALLED_INDISTINGUISHABLE]
    return (
        f"Rotation failures in class {row.name} are said to be impossible to tell from training images, but "
        f"Table {row['table']} separates them with p = {row['p']:.1e}. The effect is {row['size']} (delta "
        f"{row['cliffs_delta']:g}), which is not the same as absent."
    )


def _repeated_deviations(distances: pd.DataFrame) -> list[str]:
    return [
        f"In Table {table}, classes {' and '.join(map(str, rows['class']))} share a standard deviation of "
        f"{std:g} to the last digit, which suggests that one was copied from the other."
        for (table, std), rows in distances.groupby(["table", "std"])
        if len(rows) > 1
    ]


def _effect_sizes_misdescribed(tests: pd.DataFrame) -> str:
    marked = tests.loc[tests["size"] != "negligible", "cliffs_delta"]
    return (
        "Cohen's d is presented as non-parametric, though it is built from means and standard deviations. "
        "The size limits for Cliff's delta are also given without the absolute value: read literally, they "
        f"would make {(marked < 0).sum()} of the {len(marked)} small, medium or large deltas negligible."
    )
