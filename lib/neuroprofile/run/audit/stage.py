"""The audit notebook's handle on its folder."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile import plots
from neuroprofile.arrays import Array
from neuroprofile.plots.pictures import thumbnail
from neuroprofile.run.audit.figures import Figures
from neuroprofile.run.audit.gates import Gate
from neuroprofile.run.audit.pairing import design_of
from neuroprofile.run.audit.places import require_apart
from neuroprofile.run.audit.settings import AuditSettings
from neuroprofile.run.audit.subject import Subject
from neuroprofile.run.folder import Run
from neuroprofile.run.inputs import write_model
from neuroprofile.run.manifest import AUDIT, Manifest
from neuroprofile.run.settings import changed
from neuroprofile.run.stage import Stage


class AuditStage(Stage):
    """Its settings are those of the parameters cell alone: the folder remembers none for it."""

    kind, usual_folder = AUDIT, "audit"

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        super().__init__(AUDIT.first, namespace)
        if not self.manifest.path.exists():
            self.manifest.save()  # which claims the folder before any step writes to it

    def save_subject(self, name: str, subject: Subject) -> None:
        """Keep the model, or what finds it again, and what a later audit must match to be compared with this."""
        net = subject.net
        write_model(self, name, net, subject.dataset)
        layers = list(net.trace(subject.test.images[:0]).layers)
        self.outputs.write(
            "traces/network", {"layer": net.layer, "layers": layers, "identity": net.identity()}
        )
        self.outputs.write("data/design", design_of(self, subject))
        self._saved.add(name)

    def save_rows(self, name: str, rows: pd.DataFrame | None) -> pd.DataFrame | None:
        """Keep a table with the name of each class beside its number."""
        if rows is not None:
            names = dict(enumerate(self.dataset.class_names))
            rows = rows.copy()
            for column in rows.columns.intersection(["class", "taken_for", "label", "prediction"]):
                rows.insert(rows.columns.get_loc(column) + 1, f"{column}_name", rows[column].map(names))
        return self.save(name, rows)

    def save_gallery(self, name: str, cases: pd.DataFrame | None, *images: Array) -> Any:
        """Keep a few rows, and for each its picture from every one of `images`."""
        if cases is None or cases.empty:
            return self.save(name, None)
        small = np.array(
            [[thumbnail(image, self.dataset.values[:2]) for image in each[:]] for each in images]
        )
        self.outputs.write_array(f"figures/{name}", small)
        return self.save(name, plots.cases(self.save_rows(name, cases), small))

    def save_figures(self, name: str, figures: Figures, *, fallback: str | None) -> pd.DataFrame:
        """Write audit.json, with the verdict of each gate, and return those."""
        document = figures.document()
        gates = [Gate.parse(text).judged(document, vars(self.settings)) for text in self.settings.require]
        facts: dict[str, Any] = {
            "model": self.dataset.model_name,
            "test": self.dataset.name,
            "warnings": self.warnings,
        }
        if self.settings.against:
            facts["compared_with"] = Run(self.settings.against).dataset.model_name
        self.save(name, document | facts | {"fallback": fallback, "gates": gates})
        self.outputs.write("figures", figures.table())
        return pd.DataFrame(gates, columns=["require", "passed", "message"])

    def _adopt_parameters(self, namespace: Mapping[str, Any]) -> None:
        given = {name: namespace[name] for name in AuditSettings.model_fields if name in namespace}
        self.preset, self.requested = self.manifest.preset, changed({}, given, AuditSettings)
        self.settings = SimpleNamespace(**self.requested)
        require_apart(self.folder, self.requested)

    def _cautions(self, name: str, result: Any) -> list[str]:
        return []  # the page gives each in its own section

    def _report(self, manifest: Manifest) -> None:
        from neuroprofile.report.audit import write_page

        print(f"The page is {write_page(Run(self.folder))}.")
