"""`make reference`: publish a finished full-size run as the project's reference results."""

import shutil
import sys
from pathlib import Path

from neuroprofile.files import write_json, write_text
from neuroprofile.report.study import Article
from neuroprofile.resources import ROOT
from neuroprofile.run.folder import Run
from neuroprofile.run.settings import PLACES, preset_settings
from neuroprofile.run.stages import PER_IMAGE_TABLES, STAGES, code_hash, library_hash

_START, _END = "<!-- findings -->\n", "<!-- end of findings -->\n"
_HEADLINES = {
    "The question": ("answer",),
    "The paper's claims, as the report numbers them": ("claims",),
    "The claims on other networks": ("variability_claims", "variability_scopes"),
    "The monitor": ("contest",),
    "The monitor on other networks": ("variability_monitor",),
    "Evasion": ("evasion",),
    "Learning from failures": ("fine_tuning",),
}


def publish(run: Run, root: Path) -> None:
    """Write data/reference/, figures/, docs/report.html and the README's findings under `root`."""
    standard, library = preset_settings("paper"), library_hash()
    for name in STAGES:
        if reason := run.manifest.why_run(name, standard, code_hash(name, library)):
            raise ValueError(
                f"{run.folder} is not the standard study on this code ({name}: {reason}). Run make study."
            )
    readme = (root / "README.md").read_text(encoding="utf-8")
    before, _, rest = readme.partition(_START)
    if _END not in rest:
        raise ValueError(f"README.md has lost the lines {_START.strip()} and {_END.strip()}.")

    tables = [path for path in (run.folder / "tables").iterdir() if path.stem not in PER_IMAGE_TABLES]
    _mirror(tables, root / "data" / "reference")
    _mirror(list((run.folder / "figures").glob("*.png")), root / "figures")
    shutil.copyfile(run.folder / "report.html", root / "docs" / "report.html")
    records = {
        name: record | {"settings": {n: value for n, value in record["settings"].items() if n not in PLACES}}
        for name, record in run.manifest.records.items()
    }
    write_json(root / "data" / "reference" / "stages.json", records)

    findings = Article(run).findings
    bullets = [
        f"- **{lead}.** {' '.join(findings[key] for key in keys)}\n" for lead, keys in _HEADLINES.items()
    ]
    write_text(root / "README.md", before + _START + "".join(bullets) + _END + rest.partition(_END)[2])


def _mirror(files: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():
        if old.is_file():
            old.unlink()
    for file in files:
        shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    try:
        publish(Run(sys.argv[1]), ROOT)
    except ValueError as error:
        sys.exit(str(error))
