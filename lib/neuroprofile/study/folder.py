"""The folder of a study's run."""

from types import SimpleNamespace
from typing import Self

import numpy as np

from neuroprofile.changes.families import REFLECT, Fill
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data.dataset import Split
from neuroprofile.models.classifier import Classifier, with_layer, with_layers
from neuroprofile.models.reader import Layers
from neuroprofile.serving.folder import Detectors, ExplorerData, ModelFolder, Wording
from neuroprofile.storage.migrations.network import network_to_current
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.settings import preset_settings
from neuroprofile.study.stages import FIRST_STAGE
from neuroprofile.trace import Trace

_SUITE_STAGES = ("07_transformations", "08_monitor")  # each stores a suite of failures


class Run(ModelFolder):
    """What the finished stages have left in `folder`. `trust` lets its model run code."""

    manifest: RunManifest
    manifest_class = RunManifest
    source_name = FIRST_STAGE
    wording = Wording(
        scale_source="the training set",
        no_monitor="p_value, flagged and novelty are empty, because this run has no monitor. Run its stage 08_monitor.",
        no_error_model="risk is empty, because this run has no error model. Run its stage 10_errors.",
        gain_watch="Run its stage 10_errors",
    )

    def require(self, *stages: str) -> Self:
        """Refuse a folder in which these stages are not finished and up to date."""
        self.manifest.require_present()
        if missing := self.manifest.first_missing(*stages):
            raise ValueError(f"In {self.folder}, {missing} is missing or out of date. {self._repeat}.")
        return self

    def require_scorable(self) -> Self:
        return self.require("03_density")

    def require_explorable(self) -> Self:
        return self.require("04_derive_data")

    def detectors(self) -> Detectors:
        """The monitor and the error model count once their stages are up to date."""
        return Detectors(
            profiles=self.has_profiles,
            monitor=self.manifest.stands("08_monitor"),
            error_model=self.manifest.stands("10_errors"),
        )

    def explorer_data(self) -> ExplorerData:
        """A run has the paper's four sets, and the activations that its histograms were fitted on."""
        fitted, _ = self.counted("train", self.settings_of("03_density").correct_only)
        rows = np.searchsorted(self.split("train").rows, fitted.rows)
        activations = self.trace("train").activations
        return ExplorerData(
            sets=["train", "test", "noise", "rotation"],
            distances=self.table("distances"),
            fill=self.fill(self.settings_of("04_derive_data").border),
            no_monitor="None in this run: stage 08_monitor adds it.",
            missing_suites=[stage for stage in _SUITE_STAGES if not self.manifest.stands(stage)],
            fitted_on=lambda label, neuron: activations[rows[fitted.labels == label], neuron],
        )

    def settings_of(self, stage: str) -> SimpleNamespace:
        """The settings that a stage ran with. One that is newer than the run had its default."""
        return SimpleNamespace(**preset_settings("paper") | self.manifest.records[stage]["settings"])

    def counted(self, name: str, correct_only: bool) -> tuple[Split, Trace]:
        """The images of a split that count towards the profiles, and their trace."""
        split = self.split(name)
        trace = self.trace(name)
        is_counted = (trace.predictions == split.labels) | (not correct_only)
        if name == "train" and not is_counted.any():
            raise BadInput("The network gets no training image right. Check --classes and the preprocessing.")
        return split[is_counted], trace[is_counted]

    def fill(self, border: str) -> Fill:
        """What geometric transformations bring in from outside an image, for this value of the setting `border`."""
        return REFLECT if border == "reflect" else self.dataset.values.low

    @blaming_input()
    def classifier_at(self, layer: str | None, layers: Layers = None) -> Classifier:
        """The run's network, read at `layer`."""
        trained = network_to_current({"layer": None, "identity": self.dataset.weights})
        return with_layers(with_layer(self._opened(None, trained), layer), layers)

    def _place_of(self, setting: str) -> str:
        """The latest command's path comes first, since a user's file may move without making a stage stale."""
        if self.source_record.get("batch") and self.manifest.settings[setting]:
            return self.manifest.settings[setting]
        return super()._place_of(setting)
