"""The result of replaying a suite, for a terminal and for JUnit. `outcome` is the table of `Suite.replay`."""

import warnings

import numpy as np
import pandas as pd

from neuroprofile.changes.families import Change
from neuroprofile.display import printable
from neuroprofile.storage.junit import Case

# A share of the originals. A model that is as good as the suite's, but not the same, gets a few of them wrong.
TOLERATED_LOSS = 0.05


def failure_rates(outcome: pd.DataFrame, class_names: list[str]) -> str:
    """Text with a table by family, a table by class, and the overall failure rate."""
    if outcome.empty:
        return "The suite has no cases."
    by_label = outcome.sort_values("label", kind="stable")
    class_titles = by_label.label.map(lambda label: f"{label} {printable(class_names[label])}")
    groupings = {
        "family": outcome.groupby(outcome.family.map(printable), sort=False),
        "class": by_label.groupby(class_titles, sort=False),
    }
    blocks = []
    for title, groups in groupings.items():
        rates = groups.failed.agg(cases="size", failed="sum", rate="mean").rename_axis(
            index=None, columns=title
        )
        blocks.append(rates.to_string(formatters={"rate": "{:.1%}".format}))
    blocks.append(f"{outcome.failed.sum():,} of {len(outcome):,} cases fail ({outcome.failed.mean():.1%}).")
    return "\n\n".join(blocks)


def on_originals(right: np.ndarray, noun: str) -> str:
    """A sentence on the result of `Suite.originals_right`, with a warning if the model gets too few right."""
    if (~right).mean() > TOLERATED_LOSS:
        warnings.warn(
            f"Accuracy on the unchanged {noun}s has dropped to {right.mean():.1%}, so a lower failure rate does "
            "not mean that this model is better. Compare the two models with neuroprofile audit --against.",
            stacklevel=2,
        )
    return (
        f"Accuracy on the {len(right):,} unchanged source {noun}s: {right.mean():.1%}, "
        "where the suite's model had 100%."
    )


def junit_cases(outcome: pd.DataFrame, class_names: list[str], noun: str) -> list[Case]:
    """One test case for each case of the suite, grouped by family. `noun` is what one input is called."""
    cases = []
    for row in outcome.itertuples():
        change = Change.of(row)
        how = f"strength {row.strength:.3g}" if change == Change() else str(change)
        original = f"{noun} {row.source} ({row.file})" if row.file else f"{noun} {row.source}"
        label = class_names[row.label]
        failure = f"expected {label}, got {class_names[row.replayed]}" if row.failed else None
        cases.append(Case(row.family, f"{row.family}.{label}", f"{original}: {how}", failure))
    return cases
