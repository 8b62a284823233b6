"""The stages of a run: what each notebook is set by, reads, writes and computes with."""

import hashlib
import json
from dataclasses import dataclass
from fnmatch import fnmatch

from neuroprofile.files import digest
from neuroprofile.study import settings as groups
from neuroprofile.study.resources import PACKAGE, notebook_path

_SHARED_CODE = ("arrays.py", "seeds.py", "trace.py")


@dataclass(frozen=True)
class StageSpec:
    """`inputs` are the stages whose `outputs` it reads. `code` lists paths within the package."""

    name: str
    settings: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    code: tuple[str, ...]

    def declares(self, relative: str) -> bool:
        return any(fnmatch(relative, pattern) for pattern in self.outputs)

    def code_cells(self) -> list[str]:
        cells = json.loads(notebook_path(self.name).read_text(encoding="utf-8"))["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]

    def code_hash(self) -> str:
        parts = self.code_cells() + [digest(PACKAGE / path) for path in (*_SHARED_CODE, *self.code)]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _tables(*names: str) -> tuple[str, ...]:
    return tuple(f"tables/{name}.csv" for name in names)


_TRACING = ("network", "study/traces.py")
_SHOWING = ("plots", "study/shown.py")
_SEARCHING = ("metamorphic", "study/settings.py")
_SCORING = ("profiles/histograms.py", "profiles/bins.py", "profiles/moments.py", "study/distances.py")

STAGES = {
    spec.name: spec
    for spec in (
        # No plots among its code: restyling a figure must never retrain.
        StageSpec(
            "01_train",
            settings=(*groups.SEED, *groups.DATA, *groups.NETWORK),
            inputs=(),
            outputs=("model.keras", "data/*", *_tables("history", "accuracy", "confusion")),
            code=("data", "network", "study/inputs.py"),
        ),
        StageSpec(
            "02_extract",
            settings=(*groups.LAYER,),
            inputs=("01_train",),
            outputs=("traces/*", *_tables("neurons")),
            code=(*_TRACING, "stats/normality.py", *_SHOWING),
        ),
        StageSpec(
            "03_density",
            settings=(*groups.HISTOGRAMS, *groups.COUNTED),
            inputs=("01_train", "02_extract"),
            outputs=("profiles.npz", *_tables("real_distances", "leave_one_out")),
            code=(*_SCORING, *_SHOWING),
        ),
        StageSpec(
            "04_derive_data",
            settings=(*groups.SEED, *groups.DERIVED),
            inputs=("01_train", "02_extract", "03_density"),
            outputs=("derived/*", *_tables("distances", "rotations")),
            code=(*_TRACING, *_SCORING, *_SEARCHING, *_SHOWING),
        ),
        StageSpec(
            "05_stats",
            settings=(*groups.SEED, *groups.TESTS),
            inputs=("01_train", "02_extract", "04_derive_data"),
            outputs=(*_tables("summary", "tests", "claims"), "tables/*.tex"),
            code=("stats", "study/paper_layout.py", "study/shown.py"),
        ),
        StageSpec(
            "06_figures",
            settings=(*groups.SEED,),
            inputs=("01_train", "03_density", "04_derive_data", "05_stats"),
            outputs=_tables("inside"),
            code=("stats", "study/paper_layout.py", *_SHOWING),
        ),
        StageSpec(
            "07_transformations",
            settings=(*groups.SEED, *groups.RANGES, *groups.SEARCH),
            inputs=("01_train", "02_extract", "03_density"),
            outputs=("suite.npz", *_tables("families", "failure_rates", "family_*", "fine_tuning")),
            code=(*_TRACING, *_SCORING, *_SEARCHING, "stats", *_SHOWING, "study/searches.py"),
        ),
        StageSpec(
            "08_monitor",
            settings=(*groups.SEED, *groups.SPLIT, *groups.RANGES, *groups.CONTEST),
            inputs=("01_train", "02_extract", "03_density"),
            outputs=(
                "monitor.npz",
                "evasion_suite.npz",
                *_tables("parts", "detectors", "false_alarms", "evasion"),
            ),
            code=(
                *_TRACING,
                *_SCORING,
                *_SEARCHING,
                "profiles",
                "stats",
                *_SHOWING,
                "study/searches.py",
                "study/contest.py",
                "study/caveats.py",
            ),
        ),
        StageSpec(
            "09_sensitivity",
            settings=(*groups.SEED, *groups.SENSITIVITY),
            inputs=("01_train", "02_extract", "03_density", "04_derive_data"),
            outputs=_tables("sensitivity", "noise_classes"),
            code=(
                *_TRACING,
                *_SCORING,
                "profiles/gaussians.py",
                *_SEARCHING,
                "stats",
                *_SHOWING,
                "study/searches.py",
                "study/variants.py",
            ),
        ),
        StageSpec(
            "variability",
            settings=(*groups.SWEEP,),
            inputs=(),
            outputs=_tables("variability_*"),
            code=("study/sweep/results.py", "study/sweep/across_runs.py", "stats", *_SHOWING),
        ),
    )
}
LAST_OF_PAPER = "06_figures"
# These have a row per image, and are too large to keep outside their run.
PER_IMAGE_TABLES = ("distances", "real_distances", "rotations", "family_distances", "parts")


def later_than(name: str) -> list[str]:
    """The stages that read this one's outputs, directly or through others."""
    found = [name]
    for spec in STAGES.values():
        if set(spec.inputs) & set(found):
            found.append(spec.name)
    return found[1:]


def concerns(name: str, settings: groups.Settings) -> bool:
    """The reference sweep says nothing about a user's own model or images."""
    return name != "variability" or bool(settings["sweep"]) or not (settings["model"] or settings["train"])


def select_stages(selection: str | None) -> list[str]:
    """Stage names, in order, from text such as "01-06,08"."""
    order = list(STAGES)
    if selection is None:
        return order

    def position(word: str) -> int:
        for index, name in enumerate(order):
            if word.strip().zfill(2) in (name, name.partition("_")[0]):
                return index
        raise ValueError(f"There is no stage {word!r}. Write them like 01-06,08, from: {', '.join(order)}.")

    chosen: set[int] = set()
    for item in selection.split(","):
        first, dash, last = item.partition("-")
        if not (span := range(position(first), position(last if dash else first) + 1)):
            raise ValueError(f"The stages {item} run backwards. Write the earlier one first.")
        chosen.update(span)
    return [order[index] for index in sorted(chosen)]
