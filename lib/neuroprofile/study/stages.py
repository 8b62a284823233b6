"""The stages of a run, and their order. Each stage is one of the project's notebooks."""

from neuroprofile.audit.settings import Values
from neuroprofile.storage.bundled import ROOT, parameters
from neuroprofile.study.settings import Settings

REFERENCE_SWEEP = ROOT / "data/reference/sweep"
REFERENCE_BEYOND_IMAGES = ROOT / "data/reference/beyond_images"
FIRST_STAGE = "01_train"  # the one that reads the user's model and images


# In order, each with the last stage whose results it needs.
STAGES = {
    "01_train": None,
    "02_extract": "01_train",
    "03_density": "02_extract",
    "04_derive_data": "03_density",
    "05_stats": "04_derive_data",
    "06_figures": "05_stats",
    "07_transformations": "03_density",
    "08_monitor": "03_density",
    "09_sensitivity": "04_derive_data",
    "10_errors": "03_density",
    "variability": None,
}
LAST_OF_PAPER = "06_figures"  # the paper is replicated, and a report can be written, once this has run
# How `neuroprofile run` tells a notebook that it holds the folder, and that the user trusts the model.
BATCH_VARIABLE = "NEUROPROFILE_BATCH"
TRUST_VARIABLE = "NEUROPROFILE_BATCH_TRUST"
# These have a row per image, and are too large to keep outside their run.
PER_IMAGE_TABLES = ("distances", "real_distances", "rotations", "family_distances", "parts", "duplicates")


def needs(name: str) -> list[str]:
    """The stages that must come before this one, in order."""
    previous = STAGES.get(name)
    return [*needs(previous), previous] if previous else []


def settings_taken(name: str) -> list[str]:
    """The settings that a stage uses, which are those in its notebook's parameters cell."""
    return [each for each in parameters(name) if each in Settings.model_fields]


def concerns(name: str, settings: Values) -> bool:
    """Whether a stage applies. "variability" reads the reference sweep, which says nothing about a user's files."""
    if name != "variability" or settings["sweep"]:
        return True
    return not (settings["model"] or settings["train"])


def select_stages(selection: str | None) -> list[str]:
    """Stage names, in order, from text such as "01-06,08"."""
    order = list(STAGES)
    if selection is None:
        return order
    chosen: set[str] = set()
    for item in selection.split(","):
        first, dash, last = item.partition("-")
        start = _position(first)
        end = _position(last) if dash else start
        if end < start:
            raise ValueError(f"The stages {item} run backwards. Write the earlier one first.")
        chosen.update(order[start : end + 1])
    return [name for name in order if name in chosen]


def _position(word: str) -> int:
    """The place in `STAGES` of the stage with this name or number."""
    for index, name in enumerate(STAGES):
        number = name.partition("_")[0]
        if word.strip().zfill(2) in (name, number):
            return index
    raise ValueError(f"There is no stage {word!r}. Write them like 01-06,08, from: {', '.join(STAGES)}.")
