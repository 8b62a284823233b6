"""What an audit examines, once it has been loaded and checked: the model, the inputs and the transformations."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import as_many_as_fit, child_seed
from neuroprofile.audit.gates import Gate
from neuroprofile.audit.origin import Origin
from neuroprofile.changes.families import Family
from neuroprofile.changes.kinds import InputKind
from neuroprofile.data.dataset import Dataset, Split, file_names
from neuroprofile.data.label_checks import Failure
from neuroprofile.detectors.error_model.examples import MAX_COPIES_OF_AN_INPUT
from neuroprofile.models.classifier import Classifier

# The default of each size is the most inputs that stay within two limits: on their number, and on their total number
# of values, which stands in for the time of a forward pass. These keep an audit to minutes on two cores.
SIZE_LIMITS = {
    "train_size": (10_000, 120_000_000),
    "unfamiliar_size": (2000, 45_000_000),
    "copies": (1000, 30_000_000),
    "errors_size": (500, 12_000_000),
    "search_size": (500, 310_000),
    "check_size": (256, 7_200_000),
}
MIN_SEARCH_SIZE = 50  # which gives a failure rate to within about 14 points
MIN_TRAINING_PER_CLASS = 10  # on average, so that the monitor can learn each of many classes


class Sizes(NamedTuple):
    """How many inputs each step takes. None depends on the model, so that two audits can be compared.

    `check_size` is that of the sample for the input checks. The others are the settings of those names.
    """

    train_size: int
    unfamiliar_size: int
    copies: int
    errors_size: int
    search_size: int
    check_size: int
    approximate: bool

    @classmethod
    def under(cls, settings: Any, kind: InputKind, n_test: int, n_classes: int) -> Self:
        """The sizes that the settings give, and defaults for the others."""
        defaults = {name: as_many_as_fit(kind.shape, *limits) for name, limits in SIZE_LIMITS.items()}
        defaults |= {name: min(defaults[name], most) for name, most in kind.max_sizes.items()}
        defaults["train_size"] = max(defaults["train_size"], MIN_TRAINING_PER_CLASS * n_classes)
        defaults["search_size"] = max(defaults["search_size"], MIN_SEARCH_SIZE)
        defaults["copies"] = min(defaults["copies"], MAX_COPIES_OF_AN_INPUT * n_test)
        sizes = {name: getattr(settings, name, None) or default for name, default in defaults.items()}
        approximate = not kind.are_small(kind.shape) if settings.approximate is None else settings.approximate
        return cls(**sizes, approximate=approximate)


@dataclass(frozen=True, kw_only=True)
class Subject:
    """Everything that an audit's measurements start from. `audit.preparation` makes it.

    Attributes:
        net: the model, with its preprocessing and the layers to read.
        dataset: the class names, and the other facts that the folder stores about the model and its inputs.
        kind: all that depends on the kind of input.
        families: the transformations by name.
        sizes: how many inputs each step takes.
        settings: the audit's settings, as attributes.
        given: the test inputs that the user gave, or the sample that `test_size` asks for.
        test: what remains of those, without duplicates and without inputs from the training set.
        stand_ins: (given,), positions in `test`. A kept input has its own. A left-out input has that of a random kept
            one, which takes its place when inputs are drawn for transformation. So leaving out one input changes no
            other's transformed copies, and audits that leave out different inputs can still be compared.
        groups: (test,), the number of each input's group. Without `--group`, each input has its own.
        slices: the columns that `--by` names, indexed by source.
        original_sizes: by source, each test input's size before it was resized, if that is known.
        train: a sample of the training inputs, if any were given.
        unfamiliar: a sample of the out-of-distribution inputs, if any were given.
        files: for the sets "test" and "unfamiliar", the `InputSet.names` by source.
        hashes: of the inputs of each set, and under "logits" of the model's logits for a few test inputs.
        failed_checks: a warning for each input check that the user overruled, with the name of the check.
        notes: what the user should know about the test set, such as how many inputs were left out.
        facts: the numbers of empty and of truncated test inputs, for audit.json.
        columns: the test set's further columns as text, by source, if it has any.
        origin: the audit that this one refits, if it does.
    """

    net: Classifier
    dataset: Dataset
    kind: InputKind
    families: dict[str, Family]
    sizes: Sizes
    settings: Any
    given: Split
    test: Split
    stand_ins: np.ndarray
    groups: np.ndarray
    slices: pd.DataFrame
    original_sizes: np.ndarray | None
    train: Split | None
    unfamiliar: Split | None
    files: dict[str, list[str] | None]
    hashes: dict[str, str]
    failed_checks: list[Failure]
    notes: list[str]
    facts: dict[str, int]
    columns: pd.DataFrame | None
    origin: Origin | None

    def seed(self, use: str) -> int:
        """An independent seed for each named use."""
        return child_seed(self.settings.seed, use)

    @property
    def is_tested(self) -> np.ndarray:
        """(classes,), whether predictions of each class will get a risk when new inputs are scored."""
        has_inputs = np.isin(range(self.dataset.n_classes), self.test.labels)
        return has_inputs | self.origin.tested if self.origin else has_inputs

    @property
    def warnings(self) -> list[str]:
        return [failure.message for failure in self.failed_checks]

    @property
    def approximate_families(self) -> list[str]:
        """The families that get the approximate search. One with a gate on its failure rate gets the exact search."""
        if not self.sizes.approximate:
            return []
        gated = {Gate.parse(text).key.partition(".failure_rate")[0] for text in self.settings.require}
        return [name for name in self.families if f"changes.{name}" not in gated]

    def identify(self, set_name: str, sources: np.ndarray) -> dict[str, Any]:
        """The columns source and file, by which tables identify some inputs of a set."""
        return {"source": sources, "file": file_names(self.files[set_name], sources)}

    def design(self, files_hash: str | None) -> dict[str, Any]:
        """The content of data/design.json: what a later audit must match to be compared with this one.

        `files_hash` is that of the test set's files, if it has any.
        """
        grids = {name: family.grid(self.dataset.shape) for name, family in self.families.items()}
        # Stored traces do not show which inputs they are of. Only their labels can be compared.
        inputs_hash = self.hashes["test"] if self.kind.has_model else "unknown"
        return {
            "pixels": inputs_hash,
            "files": files_hash or inputs_hash,
            "changes": {
                name: [len(grid), *grid.agg(["min", "max"]).values.ravel()] for name, grid in grids.items()
            },
            "effects": {name: getattr(family, "effect", []) for name, family in self.families.items()},
            "units": {name: family.unit for name, family in self.families.items()},
            "draws": {"seed": self.settings.seed, "copies": self.sizes.copies, "border": self.kind.fill},
            "sizes": self.sizes._asdict()
            | {"train": len(self.train or ()), "approximate": self.approximate_families},
            "failed_checks": self.failed_checks,
        }
