"""The audit that `Audit.refit` starts from: what the new audit takes over from it, and what it checks against it.

A refitted audit goes through the same steps as any other. It has no transformations, and its error model is that of
its *origin*, refitted.
"""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.arrays import Array, ValueRange
from neuroprofile.audit import loading
from neuroprofile.audit.folder import RECORD, AuditFolder
from neuroprofile.audit.groups import has_column
from neuroprofile.data.dataset import Dataset
from neuroprofile.data.input_set import InputSet
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.display import listed
from neuroprofile.models.classifier import Classifier
from neuroprofile.storage.folder import Outputs
from neuroprofile.storage.manifest import SAVED_MODELS

# These say how to read a labelled set. They are the origin's, unless the caller gives others.
READING_SETTINGS = (
    "seed",
    "label_column",
    "label_offset",
    "image_shape",
    "text_column",
    "feature_columns",
    "despite",
)
OWN_SETTINGS = ("test_size", "by", "group", "require")
# The default of test_size. The time to refit grows with the cube of the number of inputs.
MAX_LABELLED = 5000
OOD_LABELS = ("OOD", "-1")  # as a watch takes them
OOD_REFUSAL = (
    "refit takes no out-of-distribution inputs, so leave them out. The new thresholds do not account for such "
    "inputs, so serve the new audit through a watch, which can detect them."
)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A finished audit, with what it has read into memory. Its test set is not needed.

    Attributes:
        results: its folder, which is only read.
        figures: its audit.json.
        net: its model.
        errors: its error model.
        tested: (classes,), whether it gives a risk to predictions of each class.
    """

    results: AuditFolder
    figures: dict[str, Any]
    net: Classifier
    errors: ErrorModel
    tested: np.ndarray

    @property
    def dataset(self) -> Dataset:
        return self.results.dataset

    @property
    def errors_hash(self) -> str:
        """Identifies the error model."""
        return self.results.manifest.records[RECORD]["files"]["errors.npz"]

    @property
    def usual_accuracy(self) -> float:
        """The model's accuracy in the audit that began the line of refits, whose input checks it passed in full."""
        return self.figures.get("refit", {}).get("first_accuracy", self.figures["accuracy"])

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The settings of the new audit, from those that the caller has `given`."""
        allowed = (*OWN_SETTINGS, *READING_SETTINGS)
        for name in given:
            if name not in allowed:
                raise ValueError(f"refit has no setting {name!r}. It takes {listed(allowed, len(allowed))}.")
        earlier = self._settings
        settings = {name: earlier.get(name) for name in READING_SETTINGS}
        # A duplicate in another fold would make the out-of-fold risks look better than those of new inputs.
        settings["despite"] = [check for check in settings["despite"] or () if check != "repeats"] or None
        settings["model"] = None if self._saved_model else self.net.backend.reference
        settings["layers"] = list(self.errors.fitted_.encoder.signature.layers) or "none"
        settings["test_size"] = MAX_LABELLED
        settings["views"] = self.errors.views
        # A model's own names are found by themselves, together with their synonyms such as ImageNet's synsets.
        if self.dataset.class_names != self.net.class_names:
            settings["classes"] = self.dataset.class_names
        return settings | dict(given)

    def require_other_folder(self, out: Path) -> None:
        if out.resolve().is_relative_to(self.results.folder.resolve()):
            raise ValueError(
                f"refit never changes the first audit, which is in {self.results.folder}. "
                "Give `out` a folder outside that one."
            )

    def read(self, labelled: Any, settings: Any) -> InputSet:
        """The new set, in the shape of the origin's inputs."""
        preprocess = self.net.preprocess.for_further_inputs(self.dataset.values)
        sources = {"The labelled set": labelled}
        try:
            return loading.load_labelled_sets(sources, settings, self.net, preprocess, self.dataset.shape)[0]
        except ValueError as error:
            if any(repr(label) in str(error) for label in OOD_LABELS):
                raise ValueError(f"{error} {OOD_REFUSAL}") from error
            raise

    def inherit_columns(self, settings: Any, labelled: InputSet) -> list[str]:
        """Set `by` and `group` to the origin's, as far as they are unset and the new set has those columns.

        Returns:
            A note, if the origin had groups and the new set has none.
        """
        by = [column for column in self._settings.get("by") or () if has_column(labelled, column)]
        settings.by = settings.by or by or None
        group = self._settings.get("group")
        if settings.group or not group:
            return []
        if has_column(labelled, group):
            settings.group = group
            return []
        return [
            f"The first audit grouped its inputs by {group}, but the new inputs have no such column. "
            "The new thresholds therefore assume that the inputs are independent."
        ]

    def describe(self, new: Dataset, inputs: Array, settings: Any) -> Dataset:
        """The origin's facts, extended to the `new` set. One with other classes, shape or scale is refused."""
        old = self.dataset
        if new.class_names != old.class_names:
            raise ValueError(
                f"The labels name the classes {listed(new.class_names, 12)}, "
                f"but the first audit has {listed(old.class_names, 12)}. Use those names."
            )
        kind = self.errors.fitted_.encoder.kind
        kind.require_shape(inputs, "those of the first audit")
        if "pixels" not in (settings.despite or ()):
            kind.require_scale(inputs, "the first audit", labelled=True)
        values = ValueRange(
            low=min(old.values.low, new.values.low),
            high=max(old.values.high, new.values.high),
            whole=old.values.whole and new.values.whole,
        )
        return replace(new, model_name=old.model_name, value_range=list(values))

    def untested(self, labels: np.ndarray, dataset: Dataset) -> list[str]:
        """Notes on the classes that the new `labels` lack.

        A small random sample lacks some of many classes by chance, and its guarantee covers them all the same. So
        predictions of such a class still get a risk, if the origin gave them one.
        """
        notes = loading.untested(np.append(labels, np.flatnonzero(self.tested)), dataset)
        if names := self.classes_beyond(labels):
            notes.append(
                f"No labelled input is of class {listed(names)}. "
                "The thresholds are valid only while inputs of those classes stay rare."
            )
        return notes

    def classes_beyond(self, labels: np.ndarray) -> list[str]:
        """The names of the classes that the origin has tested, and that are not among `labels`."""
        return [
            self.dataset.class_names[label] for label in np.setdiff1d(np.flatnonzero(self.tested), labels)
        ]

    def copy_model(self, outputs: Outputs) -> None:
        """If the model was opened from the origin's folder, give the new audit a copy, so that it stands alone."""
        if name := self._saved_model:
            outputs.write_with(partial(shutil.copyfile, self.results.file(name)), name)

    @property
    def _settings(self) -> dict[str, Any]:
        return self.results.manifest.records[RECORD]["settings"]

    @property
    def _saved_model(self) -> str | None:
        """The file in the origin's folder that the model was opened from, if it was."""
        names_by_path = {str(self.results.folder / name): name for name in SAVED_MODELS}
        return names_by_path.get(self.net.backend.reference or "")
