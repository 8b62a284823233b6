"""`make settings-page`: write the tables of docs/settings.md from the settings model."""

from pydantic.fields import FieldInfo

from neuroprofile.audit.settings import AuditSettings, SharedSettings
from neuroprofile.storage.bundled import ROOT
from neuroprofile.storage.files import write_text
from neuroprofile.study.settings import Settings
from neuroprofile.study.stages import STAGES, settings_taken

PAGE = ROOT / "docs" / "settings.md"
SHARED = SharedSettings.model_fields
_START = "<!-- The rest is written by `make settings-page`. -->\n"
_HEADINGS = "| Setting | Default | Meaning |\n|---|---|---|\n"


def current_text() -> str:
    """The page's own opening, then a table for each notebook of the settings that no earlier one takes."""
    text, listed = PAGE.read_text(encoding="utf-8").partition(_START)[0] + _START, set[str]()
    taken = {stage: settings_taken(stage) for stage in STAGES}
    for stage, names in taken.items():
        if new := [name for name in names if name not in listed]:
            text += f"\n## {stage}\n\n{_HEADINGS}"
        for name in new:
            others = [other[:2] for other in taken if other != stage and name in taken[other]]
            text += _row(
                name, Settings.model_fields[name], f" Also used in {', '.join(others)}." * bool(others)
            )
        listed.update(new)
    text += f"\n## audit\n\nThe [default sizes](audit.md#sizes) depend on the inputs.\n\n{_HEADINGS}"
    return text + "".join(_row(*item) for item in AuditSettings.model_fields.items() if item[0] not in SHARED)


def _row(name: str, field: FieldInfo, also: str = "") -> str:
    values = field.default if isinstance(field.default, list) else [field.default]
    default = ", ".join(f"{value:g}" if isinstance(value, float) else str(value).lower() for value in values)
    return f"| `{name}`{'†' * (name in SHARED)} | {default or 'none'} | {field.description}{also} |\n"


if __name__ == "__main__":
    write_text(PAGE, current_text())
