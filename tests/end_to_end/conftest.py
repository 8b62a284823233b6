import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture
def browser_page():
    """A page in headless Chromium. Closed after each test, since Playwright holds the thread's event loop."""
    name = os.environ.get("NEUROPROFILE_CHROMIUM")
    program = shutil.which(name) if name else shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Chromium was not found: put it on PATH, or name it in NEUROPROFILE_CHROMIUM.")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", *offline])
        yield browser.new_page()
        browser.close()
