"""One run of a sweep, and what comes back from it."""

from dataclasses import dataclass, field
from typing import Any

from neuroprofile.study.settings import Settings, preset_settings


@dataclass(frozen=True)
class Cell:
    """`name` follows from the settings and stages alone. `variant` is its grid entry's name, if any."""

    name: str
    variant: str | None
    preset: str
    stages: tuple[str, ...]
    settings: Settings

    def changes(self) -> dict[str, str]:
        """The departures from the preset, written as `--set` takes them."""
        standard = preset_settings(self.preset)
        return {name: setting_text(value) for name, value in self.settings.items() if value != standard[name]}


@dataclass(frozen=True)
class Outcome:
    """`files` are by their path in the run folder. `error` says why the cell failed, if it did."""

    files: dict[str, bytes] = field(default_factory=dict)
    error: str | None = None
    seconds: float = 0.0


def setting_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
