"""The manifest of a study's run: which stages are up to date, and why one must run again."""

from pathlib import Path

from neuroprofile.audit.settings import Values
from neuroprofile.serving.sources import source_hashes
from neuroprofile.storage import bundled
from neuroprofile.storage.files import digest, hash_of
from neuroprofile.storage.manifest import RUN, SAVED_MODELS, Manifest
from neuroprofile.storage.migrations.manifest import convert_stages_of_release_0_1
from neuroprofile.study import stages
from neuroprofile.study.additions import addition_files
from neuroprofile.study.settings import PLACES, preset_settings


class RunManifest(Manifest):
    """Has a record for each finished stage. `preset` and `settings` are those of the last command."""

    kind = RUN

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.settings = preset_settings(self.preset) | self.settings
        convert_stages_of_release_0_1(folder, self.records)

    def keeps_page(self, name: str) -> bool:
        """A study's first report lacks only the later stages, so it stays when one of those is added."""
        return not self.first_missing(stages.LAST_OF_PAPER) and not self.stands(name)

    def before(self, name: str) -> str:
        """A hash of the settings and results of the stages that this one needs."""
        # Saving a model twice gives different bytes, so its identity in data/dataset.json counts in their place.
        uncounted = (*PLACES, *SAVED_MODELS)
        facts = []
        for earlier in stages.needs(name):
            for part in ("settings", "files"):
                values = self.records.get(earlier, {}).get(part, {})
                facts.append({key: value for key, value in values.items() if key not in uncounted})
        return hash_of(facts)

    def first_missing(self, *names: str) -> str | None:
        """The first stage that must run before all of `names` are up to date, or None if they are."""
        for name in names:
            for needed in (*stages.needs(name), name):
                if not self.stands(needed):
                    return needed
        return None

    def stamp(self, name: str, settings: Values) -> str:
        """A hash of all that a stage's results follow from: settings, code, input files and earlier results."""
        own = {each: settings[each] for each in stages.settings_taken(name)}
        code = bundled.code_cells(name), bundled.library_hash()
        counted = {each: value for each, value in own.items() if each not in PLACES}
        return hash_of(counted, code, stage_source_hashes(own), self.before(name))

    def why_run(self, name: str, settings: Values) -> str | None:
        """Why `neuroprofile run` must run this stage, or None if it can be skipped."""
        if name not in self.records:
            return "not run yet"
        if different := self.different_settings(name, settings):
            return f"{', '.join(different)} changed"
        if self.records[name].get("stamp") != self.stamp(name, settings):
            return "its code or its inputs changed, or it was run by hand"
        if not (self.folder / "notebooks" / f"{name}.ipynb").exists():
            return "its executed notebook is missing"
        damaged = (each for each in self.records[name]["files"] if not self.is_intact(each))
        return next((f"{each} is missing or altered" for each in damaged), None)

    def different_settings(self, name: str, settings: Values) -> list[str]:
        """The names of those `settings` that the stage ran with other values of.

        A setting that is newer than the record counts as having had its default.
        """
        used = preset_settings("paper") | self.records[name]["settings"]
        return [
            key for key in stages.settings_taken(name) if key not in PLACES and used[key] != settings[key]
        ]

    def different_sources(self, name: str, settings: Values) -> list[str]:
        """Those of the files that `settings` name which the stage read with another content, or not at all."""
        now = stage_source_hashes({each: settings[each] for each in stages.settings_taken(name)})
        then = self.records[name]["sources"]
        for key in self.records[name].get("unhashed", ()):
            if key not in then:
                now.pop(key, None)
        # A key is a setting's name, and perhaps a word such as "labels". An empty setting keeps the earlier file.
        named = (key for key in now | then if settings.get(key.split()[0], True))
        return [key for key in named if now.get(key) != then.get(key)]


def stage_source_hashes(settings: Values) -> dict[str, str]:
    """Hashes of the files outside the run folder that a stage with these settings reads."""
    hashes = source_hashes(settings)
    for key, path in addition_files(settings).items():
        if not path.is_file():
            raise ValueError(f"{path} does not exist. Check the path given for {key}.")
        hashes[key] = digest(path)
    if "sweep" in settings:
        folder = Path(settings["sweep"] or stages.REFERENCE_SWEEP)
        for path in (*folder.glob("*.csv"), *folder.glob("sweep.json")):
            hashes[f"sweep/{path.name}"] = digest(path)
        # The stage that reads a sweep also reads these.
        hashes["beyond_images"] = digest(stages.REFERENCE_BEYOND_IMAGES)
    return hashes
