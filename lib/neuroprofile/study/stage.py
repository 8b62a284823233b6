"""`Stage`: how a notebook of the study gets its settings, reads earlier results and saves its own."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import Image
from matplotlib.figure import Figure

from neuroprofile.arrays import Array, Rows, child_seed, sample_rows
from neuroprofile.audit.loading import keep_model
from neuroprofile.audit.settings import Values, changed, layers_of, require_parameters
from neuroprofile.changes.copies import TransformedInputs
from neuroprofile.changes.families import Family
from neuroprofile.changes.suite import Suite
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.detectors.error_model.model import FallbackWarning
from neuroprofile.detectors.monitor import PooledCalibrationWarning
from neuroprofile.display import listed
from neuroprofile.images.catalogue import FAMILIES, FamilyContext
from neuroprofile.images.framing import are_thumbnails
from neuroprofile.images.geometric import Rotation
from neuroprofile.models.classifier import Classifier, can_fine_tune
from neuroprofile.notebook import stop_at_errors
from neuroprofile.serving.scoring import cannot_flag, pooled_classes
from neuroprofile.storage.bundled import default_run_folder
from neuroprofile.storage.files import write_text, writing
from neuroprofile.storage.folder import Outputs
from neuroprofile.storage.manifest import locked
from neuroprofile.storage.traces import trace_into
from neuroprofile.study import stages
from neuroprofile.study.article import write_report
from neuroprofile.study.derived import Noise
from neuroprofile.study.folder import Run
from neuroprofile.study.manifest import RunManifest, stage_source_hashes
from neuroprofile.study.settings import Settings, preset_sizes
from neuroprofile.study.tables import CaptionedTables
from neuroprofile.trace import Trace


class Stage(Run):
    """A stage in progress. It reads the run folder, and what it saves enters the folder at `finish`.

    Args:
        name: of the stage, such as "03_density".
        namespace: the notebook's `globals()`, which hold the values of its parameters cell.

    Attributes:
        settings: those that the parameters cell names, and no others.
        warnings: all that `warn` was given.
    """

    @blaming_input()
    def __init__(self, name: str, namespace: Mapping[str, Any]) -> None:
        self.name = name
        self._batch = os.environ.get(stages.BATCH_VARIABLE)  # set if `neuroprofile run` executes the notebook
        if self._batch:
            trust = bool(os.environ.get(stages.TRUST_VARIABLE))
        else:
            trust = namespace.get("trust_model") is True
            stop_at_errors()
        require_parameters(name, namespace)
        folder = Path(namespace.get("run_dir") or default_run_folder("lab"))
        RunManifest.to_write(folder)
        super().__init__(folder, trust=trust)
        self._require_earlier_stages()

        preset, settings = self._settings_from(namespace)
        self.settings = SimpleNamespace(**settings)
        self.outputs = Outputs(self.folder, RunManifest, name, by_hand=not self._batch)
        self.warnings: list[str] = []
        self._seeds: dict[str, int] = {}
        self._saved: set[str] = set()
        self._namespace = namespace
        self._parameters = self._current_parameters()
        self._record = {
            "preset": preset,
            "settings": settings,
            "batch": self._batch,
            "sources": stage_source_hashes(settings),
            "after": self.manifest.before(name),
        }
        pd.set_option("display.html.use_mathjax", False)  # a class may be called "$a_$"
        pd.set_option("display.max_colwidth", None)  # tables hold whole sentences
        # `save` gives the same warnings about these detectors, and the report then has them too.
        warnings.simplefilter("ignore", PooledCalibrationWarning)
        warnings.simplefilter("ignore", FallbackWarning)

    def seed(self, use: str) -> int:
        """The seed for one random step, from the master seed and the step's name. The manifest records it."""
        self._seeds[use] = child_seed(self.settings.seed, use)
        return self._seeds[use]

    def choose(self, n: int, size: int | None, use: str) -> np.ndarray:
        """A seeded sample of the numbers under `n`, in order; all of them if `size` is None."""
        return sample_rows(np.arange(n), size, self.seed(use))

    def sample(self, split: Split, size: int | None, use: str) -> Split:
        """A seeded sample of `size` images, or all if that is None."""
        return split[self.choose(len(split), size, use)]

    def classifier_to_trace(self) -> Classifier:
        """The run's network, read at the layers that the settings `layer` and `layers` name."""
        return self.classifier_at(self.settings.layer, layers_of(self.settings))

    def rotated(self, failures: pd.DataFrame) -> Array:
        """The rotated images of some rows of the table `rotations`. Each is made when it is read."""
        training = self.split("train")
        originals = training[np.searchsorted(training.rows, failures.source)]
        fill = self.fill(self.settings_of("04_derive_data").border)
        return TransformedInputs(originals, Rotation(), failures, fill)

    def noise(self, rows: np.ndarray | None = None) -> Array:
        """The noise images of notebook 04, or only these `rows` of them. Large ones are drawn again."""
        if rows is not None:
            return Rows(self.noise(), rows)
        if self.manifest.has("derived/noise_images.npy"):
            return self.array("derived/noise_images")
        used = self.settings_of("04_derive_data")
        like = self.split("train").images
        n = len(self.trace("noise"))
        return Noise(like, n, used.noise_kind, self.dataset.values, child_seed(used.seed, "noise"))

    def families(self, net: Classifier, names: Iterable[str] = FAMILIES) -> dict[str, Family]:
        """The families of these names, by default all, within this stage's bounds."""
        made = {
            name: FAMILIES[name](FamilyContext(net, self.dataset, self.settings, self.seed)) for name in names
        }
        if lacking := [name.upper() for name in made if made[name] is None]:
            self.warn(f"{listed(lacking)} are left out: no gradient reaches this model's input.")
        return {name: family for name, family in made.items() if family is not None}

    def fine_tunes(self, net: Classifier) -> bool:
        """Whether the fine-tuning experiment is asked for, and can be done."""
        if self.settings.fine_tune and not can_fine_tune(net, self.dataset.shape):
            self.warn("Fine-tuning is left out: it needs a Keras model with weights that a gradient reaches.")
            return False
        return self.settings.fine_tune

    def warn(self, text: str) -> None:
        """Show a warning here, in the terminal of a batch run and at the top of the report."""
        self.warnings.append(text)
        print(f"Warning: {text}")

    def save(self, name: str, result: Any) -> Any:
        """Keep a table, a figure or anything with a `save` method, and return it to look at. None keeps nothing."""
        if isinstance(result, Figure):
            result = self._save_figure(name, result)
        elif isinstance(result, CaptionedTables):
            for key, layout in result.items():
                write_text(self.outputs.path(f"tables/{key}.tex"), layout.latex(label=f"tab:{key}"))
        elif self.outputs.write(name, result) is not None:
            for text in filter(None, self._caveats(name, result)):
                self.warn(text)
        self._saved.add(name)
        return result

    def save_suite(self, name: str, suite: Suite | None) -> Suite | None:
        """Save as many of a suite's failures as fit in memory, and return those."""
        if suite is None:
            return self.save(name, None)
        held = suite.held()
        if len(held) < len(suite):
            self.warn(f"The images are large, so {name}.npz keeps {len(held):,} of {len(suite):,} failures.")
        return self.save(name, held)

    def save_network(self, name: str, net: Classifier, dataset: Dataset) -> Classifier:
        """Keep the network, or else its identity, with what is known of its images."""
        keep_model(self.outputs, net, replace(dataset, weights=net.identity()))
        self._saved.add(name)
        return net

    def save_images(self, name: str, images: Array) -> None:
        """Save images if they are thumbnails. Larger ones would fill the disk, and are made again when needed."""
        if are_thumbnails(images.shape[1:]):
            self.outputs.write_array(name, images)
        self._saved.add(name)

    def save_trace(self, name: str, net: Classifier, images: Array) -> Trace:
        """Trace images onto disk, a batch at a time."""
        self._saved.discard(name)  # until it is whole
        description = f"tracing {name.rpartition('/')[2]}"
        trace = trace_into(lambda part: self.outputs.path(f"{name}_{part}.npy"), net, images, description)
        self._saved.add(name)
        return trace

    def finish(self, *results: str) -> None:
        """Move what was saved into the run, unless one of these `results` has not been."""
        self._require_same_parameters()
        if unsaved := [name for name in results if name not in self._saved]:
            raise BadInput(f"{self.name} has not saved {listed(unsaved)}. Run all of its cells.")
        lock = nullcontext() if self._batch else locked(self.folder)  # a command holds the lock already
        with blaming_input(), lock:
            facts = {"seeds": self._seeds, "warnings": list(dict.fromkeys(self.warnings))}
            self.outputs.commit(self._record | facts)
            if not self._batch:
                manifest = RunManifest(self.folder)
                print(f"Saved {len(manifest.records[self.name]['files'])} files in {self.folder.resolve()}.")
                if not manifest.first_missing(stages.LAST_OF_PAPER):
                    write_report(Run(self.folder))

    def _current_parameters(self) -> dict[str, str]:
        """The text of each value that the notebook's parameters have now."""
        names = ("run_dir", "preset", *stages.settings_taken(self.name))
        return {name: repr(self._namespace.get(name)) for name in names}

    def _require_same_parameters(self) -> None:
        """Refuse to save results of earlier parameters, as when a new `Stage` refused an edit and cells still ran."""
        current = self._current_parameters()
        if edited := [name for name in current if current[name] != self._parameters[name]]:
            raise BadInput(
                f"Nothing was saved, because these results were computed with an earlier value of {listed(edited)}. "
                "Fix any error further up, and run all cells again."
            )

    def _require_earlier_stages(self) -> None:
        """Refuse to start unless the stages that this one needs are up to date."""
        missing = [f"{name}.ipynb" for name in stages.needs(self.name) if not self.manifest.stands(name)]
        if not missing:
            return
        first, *others = missing
        then = f", then {listed(others)}" if others else ""
        raise ValueError(
            f"Run {first} first{then}: the results in {self.folder.resolve()} are missing or out of date. "
            "Or set run_dir to a finished run."
        )

    def _settings_from(self, namespace: Mapping[str, Any]) -> tuple[str, Values]:
        """The preset, and the settings that this stage takes.

        A value in the parameters cell wins. None there takes the value of an earlier stage, if the notebook is run
        by hand, or else that of the folder's last command.
        """
        preset = self.manifest.preset
        settings = dict(self.manifest.settings)
        for name in stages.STAGES:
            if self._batch or name >= self.name or not self.manifest.stands(name):
                continue
            record = self.manifest.records[name]
            if name == stages.FIRST_STAGE and record["preset"] != preset:
                preset = record["preset"]
                settings |= preset_sizes(preset)
            settings |= record["settings"]
        if namespace.get("preset"):
            preset = namespace["preset"]
            settings |= preset_sizes(preset)
        taken = stages.settings_taken(self.name)
        in_cell = {name: namespace[name] for name in taken if namespace.get(name) is not None}
        settings = changed(settings, in_cell, Settings)
        return preset, {name: settings[name] for name in taken}

    def _save_figure(self, name: str, figure: Figure) -> Image:
        """Save a PNG of at least 900 pixels' width and a PDF, and return the PNG for the notebook to show."""
        png = self.outputs.path(f"figures/{name}.png")
        with writing(png):
            figure.savefig(png, dpi=max(130, 900 / figure.get_figwidth()))
            figure.set_layout_engine("none")  # laid out once is enough
            figure.savefig(self.outputs.path(f"figures/{name}.pdf"), metadata={"CreationDate": None})
        return Image(png.read_bytes(), alt=name.replace("_", " "), width=round(figure.get_figwidth() * 90))

    def _caveats(self, name: str, result: Any) -> Iterator[str | None]:
        """What a reader must be told before trusting this result."""
        if name == "profiles":
            if missing := [title for k, title in enumerate(self.dataset.titles) if k not in result.classes_]:
                yield (
                    f"No training image counts for {listed(missing)}, so there is no profile to score by. Images "
                    "predicted as such a class stay in distances.csv without a distance."
                )
        elif name == "distances":
            if unscored := result.distance.isna().sum():
                yield f"{unscored:,} images are unscored, because their predicted class has no profile."
        elif name == "monitor":
            yield pooled_classes(result, self.dataset.titles, "image")
            yield cannot_flag(result, FALSE_ALARM_RATE, self.dataset.titles, "image")
        elif name == "errors":
            yield result.fallback_
        elif name == "tuning" and "mahalanobis" not in set(result.baseline):
            yield "This layer is too wide for the baselines that need a covariance. A narrower --layer brings them in."
