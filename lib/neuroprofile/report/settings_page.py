"""`python -m neuroprofile.report.settings_page`: write the tables of docs/settings.md from the settings model."""

from neuroprofile.files import write_text
from neuroprofile.resources import ROOT
from neuroprofile.run.settings import Settings
from neuroprofile.run.stages import STAGES, settings_taken

PAGE = ROOT / "docs" / "settings.md"
_START = "<!-- The rest is written by `make settings-page`. -->\n"


def current_text() -> str:
    """The page's own opening, then a table for each notebook of the settings that no earlier one takes."""
    text, listed = PAGE.read_text(encoding="utf-8").partition(_START)[0] + _START, set[str]()
    taken = {stage: settings_taken(stage) for stage in STAGES}
    for stage, names in taken.items():
        if new := [name for name in names if name not in listed]:
            text += f"\n## {stage}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
        for name in new:
            field = Settings.model_fields[name]
            others = [other[:2] for other in taken if other != stage and name in taken[other]]
            default = f"{field.default:g}" if isinstance(field.default, float) else str(field.default).lower()
            also = f". Also for {', '.join(others)}" * bool(others)
            text += f"| `{name}` | {default} | {field.description}{also} |\n"
        listed.update(new)
    return text


if __name__ == "__main__":
    write_text(PAGE, current_text())
