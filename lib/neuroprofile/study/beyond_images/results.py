"""The small tables that notebooks/beyond_images.ipynb stores, and that the study's report is written from."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import pandas as pd

from neuroprofile.checks import blaming_input
from neuroprofile.storage.archives import require_readable
from neuroprofile.storage.bundled import default_run_folder
from neuroprofile.storage.files import PathLike, read_json, write_json
from neuroprofile.storage.manifest import software
from neuroprofile.storage.tables import read_table, write_table
from neuroprofile.study.stages import REFERENCE_BEYOND_IMAGES

NOTEBOOK = "beyond_images"
FORMAT = "neuroprofile beyond images"
FORMAT_VERSION = 1
TABLES = ("networks", "sets", "summary", "tests", "detection", "other_seeds")
VERDICT_COLUMNS = ["network", "statement", "observed", "verdict"]
PROVENANCE_FILE = "experiment.json"


@dataclass(frozen=True, kw_only=True)
class BeyondImages:
    """The results of the paper's experiment on other inputs than images. They hold none of those inputs.

    Every table has the column "network". The sets are "train", "test", "noise" and "failures".

    Attributes:
        networks: the "neurons" of each network's profile, its "test_accuracy", the number of test inputs that were
            "searched" for a failure, and the number that "failed".
        sets: each set's size "n", how many of its inputs were "scored" with a finite distance, their "median"
            distance, the share with an activation "in_empty_bin", and the share "not_flagged" from "low" to "high".
            It also has two controls, "train, left out" and "transformed, correct".
        summary: the table of `summarise`.
        tests: the table of `compare_sets`.
        detection: the table of `wrong_or_right`, with confidence as its reference. Its sets are the "clean" and the
            "transformed" test inputs, and its detectors are "distance" and "confidence".
        other_seeds: the table of `judge_beyond_images` for further runs of the tabular experiment.
        provenance: the settings and the hashes of the inputs. `save` adds the date, the software and the machine.
    """

    networks: pd.DataFrame
    sets: pd.DataFrame
    summary: pd.DataFrame
    tests: pd.DataFrame
    detection: pd.DataFrame
    other_seeds: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=VERDICT_COLUMNS))
    provenance: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: PathLike | None = None) -> None:
        """Write a CSV file for each table, and experiment.json. The default folder is runs/beyond_images."""
        target = Path(folder or default_run_folder(NOTEBOOK))
        # This file goes first and comes back last, so that `load` refuses a mix of two experiments' tables.
        (target / PROVENANCE_FILE).unlink(missing_ok=True)
        for name in TABLES:
            write_table(target / f"{name}.csv", getattr(self, name))
        header = {"format": FORMAT, "format_version": FORMAT_VERSION}
        circumstances = {"finished": datetime.now(UTC).isoformat(timespec="seconds"), **software()}
        write_json(target / PROVENANCE_FILE, header | circumstances | self.provenance)

    @classmethod
    @blaming_input()
    def load(cls, folder: PathLike | None = None) -> Self:
        """The results that `save` wrote, or by default the reference results that come with the package."""
        source = Path(folder or REFERENCE_BEYOND_IMAGES)
        path = source / PROVENANCE_FILE
        provenance = read_json(path) if path.is_file() else {}
        if provenance.get("format") != FORMAT:
            raise ValueError(f"{source} has no finished results of {NOTEBOOK}.ipynb. Run that notebook.")
        require_readable(path, provenance["format_version"], FORMAT_VERSION)
        tables = {name: read_table(source / f"{name}.csv") for name in TABLES}
        return cls(provenance=provenance, **tables)
