"""What follows from an audit's stored tables. The page and the printed summary both report these conclusions.

A difference is *significant* here if its 95% confidence interval excludes zero.
"""

from functools import cached_property
from typing import Any

import pandas as pd

from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.outcomes import MAX_FITTING_INPUTS, clean_rows
from neuroprofile.changes.kinds import kind_named
from neuroprofile.stats.acceptance import images_needed
from neuroprofile.stats.estimates import clearly_first
from neuroprofile.stats.robustness import UNCHANGED

MAX_NAMED = 3  # transformations or classes that one sentence calls the worst
# Two models are "about as accurate" only if the interval of their difference is narrower than this.
MAX_INTERVAL_WIDTH = 0.05


class Conclusions:
    """Reads each table of a finished audit once, and draws conclusions from them.

    Attributes:
        figures: the content of audit.json.
        kind: the kind of input.
        nouns: what a sentence calls the inputs, such as "images".
    """

    def __init__(self, audit: AuditFolder) -> None:
        self.figures = audit.facts("audit")
        self.kind = kind_named(audit.dataset.kind)
        self.nouns = f"{self.kind.noun}s"
        self._audit = audit
        self._tables: dict[str, pd.DataFrame] = {}

    def table(self, name: str) -> pd.DataFrame:
        """A stored table. It is empty, and has no columns, if this audit did not make it."""
        if name not in self._tables:
            is_stored = self._audit.manifest.has(f"tables/{name}.csv")
            self._tables[name] = self._audit.measured(name) if is_stored else pd.DataFrame()
        return self._tables[name]

    @property
    def is_refit(self) -> bool:
        return "refit" in self.figures

    @cached_property
    def n_test(self) -> int:
        return len(clean_rows(self.table("outcomes")))

    @cached_property
    def n_groups(self) -> int:
        """How many independent groups the test set has. Without the setting `group`, each input is one."""
        return clean_rows(self.table("outcomes")).group.nunique()

    @property
    def independent_units(self) -> str:
        """What a sentence calls the things that `n_groups` counts."""
        return "groups" if self.n_groups < self.n_test else self.nouns

    @cached_property
    def evaluated(self) -> pd.DataFrame:
        """The outcomes of the evaluation split."""
        return self.table("outcomes").query("not fitted_on")

    @property
    def set_names(self) -> dict[str, str]:
        """What a reader calls the two values of the column "images". "Clean" needs transformed inputs as a contrast."""
        if len(self.table("changes")):
            return {UNCHANGED: f"clean {self.nouns}", "changed": f"transformed {self.nouns}"}
        return {UNCHANGED: f"{'labelled' if self.is_refit else 'test'} {self.nouns}"}

    # Accuracy.

    @property
    def harmful(self) -> pd.DataFrame:
        """The rows of "changes" that lower accuracy significantly, with the greatest drop first."""
        return self.table("changes").query("drop_low > 0")

    @property
    def most_harmful(self) -> list[str]:
        """The few transformations whose intervals lie clear of all others, if there are such. They are not ranked."""
        changes = self.table("changes")
        if changes.empty:
            return []
        count = clearly_first(changes.drop_low, changes.drop_high)
        if count > min(MAX_NAMED, len(self.harmful)) or count == len(changes):
            return []
        return sorted(self.harmful.change.head(count))

    @property
    def weakest_classes(self) -> pd.DataFrame:
        """The few rows of "classes" whose intervals lie under all others, if there are such."""
        classes = self.table("classes")
        if classes.empty:
            return classes
        count = clearly_first(-classes.accuracy_high, -classes.accuracy_low)
        return classes.head(count if count <= MAX_NAMED and count < len(classes) else 0)

    @property
    def weak_classes(self) -> pd.DataFrame:
        """The rows of "classes" whose intervals lie under that of the overall accuracy."""
        classes = self.table("classes")
        return classes[classes.accuracy_high < self.figures["accuracy_low"]]

    @cached_property
    def weak_spots(self) -> list[dict[str, Any]]:
        """The rows of "weak_spots", each with its commonest classes.

        `main_classes` are the fewest classes, up to `MAX_NAMED`, that make up over half of the spot. `main_share` is
        their share of the spot, and `usual_share` their share of the test set.
        """
        members = self.table(f"weak_spot_{self.nouns}")
        all_labels = clean_rows(self.table("outcomes")).label
        spots = self.table("weak_spots").to_dict("records")
        for spot in spots:
            shares = members.label[members.spot == spot["spot"]].value_counts(normalize=True)
            n_for_majority = 1 + (shares.cumsum() <= 0.5).sum()
            main = shares.head(min(n_for_majority, MAX_NAMED))
            spot["main_classes"] = main.index.tolist()
            spot["main_share"] = main.sum()
            spot["usual_share"] = all_labels.isin(main.index).mean()
        return spots

    # Deployment.

    def inputs_needed(self, max_error: float) -> int | None:
        """Roughly how many independent test inputs would certify this target. None if no number would."""
        clean = clean_rows(self.evaluated)
        n_needed = images_needed(clean.risk, ~clean.right, max_error, clean.group)
        if n_needed is None:
            return None
        # An audit certifies on half of its test set, and a refit on all of it.
        return int(float(f"{n_needed if self.is_refit else 2 * n_needed:.2g}"))

    def can_be_certified(self, max_error: float) -> bool:
        """Whether an audit of more test inputs can be expected to certify this target."""
        n_needed = self.inputs_needed(max_error)
        return n_needed is not None and (self.is_refit or n_needed <= 2 * MAX_FITTING_INPUTS)

    def what_it_would_take(self, max_error: float) -> str:
        """Sentences on a target that is not certified: how many test inputs it needs, or why more would not help."""
        n_needed = self.inputs_needed(max_error)
        if n_needed is None:
            return (
                "Even the predictions with the lowest risk are wrong too often, "
                f"so more test {self.independent_units} are unlikely to help."
            )
        amount = f"A guarantee would take about {n_needed:,} test {self.independent_units}"
        if self.can_be_certified(max_error):
            return f"{amount}, and this audit had {self.n_groups:,}."
        return f"{amount}, which is more than the {2 * MAX_FITTING_INPUTS:,} that an audit can use for this."

    # The comparison with an earlier model.

    def regressions(self, name: str) -> list[dict[str, Any]]:
        """Where this model is significantly worse: rows of "against", "against_classes" or "against_slices".

        The greatest fall is first. The row of the clean inputs in "against" is left out.
        """
        table = self.table(name)
        if table.empty:
            return []
        if name == "against":
            table = table[table.change != UNCHANGED]
        return table.query("difference_high < 0").sort_values("difference", kind="stable").to_dict("records")

    @property
    def has_regressions(self) -> bool:
        return any(self.regressions(name) for name in ("against", "against_classes", "against_slices"))

    @property
    def comparison(self) -> tuple[str, str]:
        """Two sentences: whether this model is better or worse than the earlier one, and by how much."""
        clean = clean_rows(self.table("against")).iloc[0]
        exception = " overall, but worse in places" if self.has_regressions else ""
        if clean.difference_high < 0:
            headline = "This model is worse than the earlier model."
        elif clean.difference_low > 0:
            headline = f"This model is better than the earlier model{exception}."
        elif clean.difference_high - clean.difference_low < MAX_INTERVAL_WIDTH:
            headline = f"This model is about as accurate as the earlier model{exception}."
        else:
            headline = (
                f"There are too few test {self.nouns} to tell whether this model is better or worse overall."
            )

        subject = f"Accuracy on {self.set_names[UNCHANGED]}"
        if f"{clean.earlier:.1%}" == f"{clean.accuracy:.1%}":
            return headline, f"{subject} is {clean.accuracy:.1%} for both models."
        verb = "rose" if clean.difference > 0 else "fell"
        amount = f"{100 * abs(clean.difference):.1f} percentage points"
        return headline, f"{subject} {verb} by {amount}, from {clean.earlier:.1%} to {clean.accuracy:.1%}."
