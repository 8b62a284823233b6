"""The stages of a run. Each is a notebook, which comes with the project, in a checkout or inside a wheel."""

from neuroprofile.audit.settings import Values
from neuroprofile.storage.bundled import ROOT, parameters
from neuroprofile.study.settings import Settings

REFERENCE_SWEEP = ROOT / "data/reference/sweep"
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
LAST_OF_PAPER = "06_figures"
# How `neuroprofile run` tells a notebook that it holds the folder, and that the user trusts the model.
BATCH_VARIABLE, TRUST_VARIABLE = "NEUROPROFILE_BATCH", "NEUROPROFILE_BATCH_TRUST"
# These have a row per image, and are too large to keep outside their run.
PER_IMAGE_TABLES = ("distances", "real_distances", "rotations", "family_distances", "parts", "duplicates")


def needs(name: str) -> list[str]:
    """The stages that must come before this one, in order."""
    return [*needs(before), before] if (before := STAGES.get(name)) else []


def settings_taken(name: str) -> list[str]:
    return [each for each in parameters(name) if each in Settings.model_fields]


def concerns(name: str, settings: Values) -> bool:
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
