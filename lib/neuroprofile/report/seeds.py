"""What the sweep knows of this very study under other training seeds."""

import pandas as pd

from neuroprofile.paper.across_runs import BEST_BASELINE
from neuroprofile.paper.agreement import Agreement, rotation_agreement
from neuroprofile.run.folder import Run
from neuroprofile.wording import span


def beside(value: float, lowest: float, highest: float, spec: str) -> str:
    """The other seeds' range, worded for brackets after a value. A bare range that misses it would read as a slip."""
    others, shown = span([lowest, highest], spec), format(value, spec)
    if shown == others:
        return "the same with other seeds"
    within = lowest <= value <= highest or shown in (format(lowest, spec), format(highest, spec))
    return others if within else f"but {others} with other seeds"


class OtherSeeds:
    """`n` counts those runs. It is 0 unless this run is the `standard` study, and the sweep repeats that."""

    def __init__(self, run: Run, *, standard: bool) -> None:
        swept = standard and run.manifest.has("tables/variability_headlines.csv")
        self.n = 0
        if swept and (group := run.facts("notes/sweep")["standard"]):

            def own(name: str, *columns: str) -> pd.DataFrame:
                table = run.table(f"variability_{name}")
                return table[(table[list(columns)].astype(str) == [group[c] for c in columns]).all(axis=1)]

            self.n = int(own("runs", "data", "network").runs.sum())
            self._headlines, self._claims = own("headlines", "group"), own("claims", "group")
            self._deltas, self._margins = own("deltas", "data", "network"), own("monitor", "group")

    def span(self, value: float, measure: str, detector: str, name: str, spec: str = ".0%") -> str:
        """The range of the headline figure that has this value here, or nothing if the sweep lacks it."""
        if not self.n:
            return ""
        rows = self._headlines
        rows = rows[(rows.measure == measure) & (rows.detector == detector) & (rows["set"] == name)]
        return beside(value, rows.lowest.min(), rows.highest.max(), spec) if rows.lowest.notna().any() else ""

    def margins(self) -> pd.DataFrame:
        """The monitor against the best baseline, in each of those runs."""
        return self._margins[self._margins.against == BEST_BASELINE] if self.n else pd.DataFrame()

    def holding(self, claim: int, name: str) -> str:
        rows = self._claims[(self._claims.claim == claim) & (self._claims["set"] == name)]
        return f"{rows.holds.sum()} of {rows.judged.sum()}"

    def agreement(self) -> Agreement | None:
        found = rotation_agreement(self._deltas) if self.n else None
        return found if found and found.classes else None
