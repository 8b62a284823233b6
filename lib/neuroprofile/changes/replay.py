"""The outcome of replaying a suite, for a terminal and for a CI server."""

import numpy as np
import pandas as pd

from neuroprofile.changes.geometric import Change
from neuroprofile.junit import Case
from neuroprofile.wording import printable

# A model that is as good but not the same gets a few of the originals wrong.
_TOLERATED_LOSS = 0.05


def failure_rates(outcome: pd.DataFrame, class_names: list[str]) -> str:
    """Tables by family and by class, and the overall rate. `outcome` comes from `Suite.replay`."""
    if outcome.empty:
        return "The suite has no cases."
    names = [printable(name) for name in class_names]
    named = outcome.sort_values("label", kind="stable")
    groupings = {
        "family": outcome.groupby(outcome.family.map(printable), sort=False),
        "class": named.groupby(named.label.map(lambda k: f"{k} {names[k]}"), sort=False),
    }
    blocks = []
    for title, groups in groupings.items():
        rates = groups.failed.agg(cases="size", failed="sum", rate="mean").rename_axis(
            index=None, columns=title
        )
        blocks.append(rates.to_string(formatters={"rate": "{:.1%}".format}))
    total = f"{outcome.failed.sum():,} of {len(outcome):,} cases fail ({outcome.failed.mean():.1%})."
    return "\n\n".join([*blocks, total])


def originals_accuracy(right: np.ndarray) -> str:
    return (
        f"Accuracy on the {len(right):,} unchanged source images: {right.mean():.1%}, where the suite's model "
        "had 100%."
    )


def originals_caution(right: np.ndarray) -> str | None:
    if (~right).mean() <= _TOLERATED_LOSS:
        return None
    return (
        f"Accuracy on the unchanged images has dropped to {right.mean():.1%}, so fewer failing cases do not show a "
        "better model. Compare the two with neuroprofile audit --against."
    )


def junit_cases(outcome: pd.DataFrame, class_names: list[str]) -> list[Case]:
    """One for each image, grouped by family."""
    cases = []
    for row in outcome.itertuples():
        change, label = Change.of(row), class_names[row.label]
        how = str(change) if change != Change() else f"strength {row.strength:.3g}"
        file = getattr(row, "file", "")
        name = f"image {row.source}{f' ({file})' * bool(file)}: {how}"
        failure = f"expected {label}, got {class_names[row.replayed]}" if row.failed else None
        cases.append(Case(row.family, f"{row.family}.{label}", name, failure))
    return cases
