"""The folder of an audit."""

from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from neuroprofile.changes.kinds import kind_named
from neuroprofile.data.dataset import IMAGES
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.models.classifier import Classifier
from neuroprofile.models.opening import model_file
from neuroprofile.serving.folder import Detectors, ExplorerData, ModelFolder, Wording
from neuroprofile.storage.manifest import AUDIT, Manifest
from neuroprofile.storage.migrations.audit import watch_table_to_current

RECORD = "audit"  # the name of the one record in an audit's manifest


class AuditManifest(Manifest):
    kind = AUDIT


class AuditFolder(ModelFolder):
    """An audit's results. They enter the folder all at once, so it is either finished or has none."""

    manifest_class = AuditManifest
    source_name = RECORD
    wording = Wording(
        scale_source="the test set",
        no_monitor="Only confidence and risk are given. This audit had too few inputs per class to fit the monitor.",
        no_error_model="risk is empty, because this audit has no error model. Repeat the audit.",
        gain_watch="Repeat the audit",
    )

    def require(self) -> Self:
        """Refuse a folder that holds no finished audit."""
        self.manifest.require_present()
        if not self.manifest.stands(RECORD):
            raise ValueError(f"In {self.folder}, audit is missing or out of date. {self._repeat}.")
        return self

    def require_scorable(self) -> Self:
        return self.require()

    def require_explorable(self) -> Self:
        kind = self.require().dataset.kind
        if kind != IMAGES:
            raise ValueError(f"The explorer cannot show an audit of {kind}. Open its report.html.")
        return self

    @property
    def needs_trust(self) -> bool:
        """Whether to give `trust=True` on opening the audit: its model is a function, or was opened with trust."""
        name = self.source_record["settings"]["model"]
        if not name:
            return False
        file = model_file(name)
        return (file is not None and file.suffix == ".py") or self.facts("data/design").get("trusted", False)

    def table(self, name: str) -> pd.DataFrame:
        table = super().table(name)
        return watch_table_to_current(table) if name == "watch" else table

    def measured(self, name: str) -> pd.DataFrame:
        """A table with its columns named as in the code, whatever the kind of input calls them."""
        stored_names = kind_named(self.dataset.kind).column_names
        return self.table(name).rename(columns={stored: own for own, stored in stored_names.items()})

    def detectors(self) -> Detectors:
        """An audit with too few images of a class has neither profiles nor a monitor."""
        has_monitor = self.has_profiles or self.manifest.has("monitor.npz")
        return Detectors(profiles=self.has_profiles, monitor=has_monitor, error_model=True)

    def tested_classes(self) -> np.ndarray:
        """The audit's own counts decide, since it leaves out duplicates."""
        document = self.facts("audit")
        classes = document.get("classes")
        if not classes:
            return super().tested_classes()
        inherited = set(document.get("refit", {}).get("inherited_classes", ()))
        return np.array([classes[name]["n"] > 0 or name in inherited for name in self.dataset.class_names])

    def errors(self, net: Classifier) -> ErrorModel:
        # Large test images stay outside the folder, where a server may not find them.
        images = "data/test_images.npy"
        holds_images = self.manifest.has(images) and (self.folder / images).exists()
        load = partial(
            ErrorModel.load,
            net=net,
            held_out_labels=self._fitting_labels,
            usual_inputs=(lambda: self.split("test").images) if holds_images else None,
        )
        return self.read("errors.npz", load)

    def _fitting_labels(self) -> np.ndarray:
        """Of the clean test images that the error model was fitted on, in its order."""
        return self.table("outcomes").query("change == 'unchanged' and fitted_on").label.to_numpy(int)

    def explorer_data(self) -> ExplorerData:
        """An audit has the distances of its test images alone, and no training activations."""
        if self.manifest.has("profiles.npz"):
            distances = self.table("real_distances")
        else:
            distances = pd.DataFrame(columns=["set", "prediction", "distance"], dtype=float)
        return ExplorerData(
            sets=["test"],
            distances=distances,
            fill=self.facts("data/design")["draws"]["border"],
            no_monitor="The audit had too few images per class to fit the monitor.",
            missing_suites=[],
            fitted_on=None,
        )
