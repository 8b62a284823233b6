"""What the sweep knows of this very study under other training seeds."""

import pandas as pd

from neuroprofile.paper.agreement import Agreement, rotation_agreement
from neuroprofile.run.folder import Run
from neuroprofile.wording import span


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
            self._deltas = own("deltas", "data", "network")

    def span(self, measure: str, detector: str, name: str, spec: str) -> str:
        """The range of a headline figure, or nothing if the sweep lacks it."""
        if not self.n:
            return ""
        rows = self._headlines
        rows = rows[(rows.measure == measure) & (rows.detector == detector) & (rows["set"] == name)]
        return span([*rows.lowest, *rows.highest], spec) if len(rows) else ""

    def holding(self, claim: int, name: str) -> str:
        rows = self._claims[(self._claims.claim == claim) & (self._claims["set"] == name)]
        return f"{rows.holds.sum()} of {rows.judged.sum()}"

    def agreement(self) -> Agreement | None:
        found = rotation_agreement(self._deltas) if self.n else None
        return found if found and found.classes else None
