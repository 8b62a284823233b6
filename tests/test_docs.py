from pathlib import Path

from settings_page import current_text

DOCS = Path(__file__).parents[1] / "docs"


def test_the_page_of_settings_is_up_to_date():
    assert (DOCS / "settings.md").read_text(encoding="utf-8") == current_text(), "run: make settings-page"
