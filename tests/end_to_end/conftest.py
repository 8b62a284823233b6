import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def neuroprofile():
    """Run the installed command, check its exit status and return the finished process."""

    def command(*arguments, status=0):
        program = Path(sys.executable).with_name("neuroprofile")
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return command


@pytest.fixture(scope="session")
def quick_run(neuroprofile, tmp_path_factory):
    """A finished quick run, to read only. NEUROPROFILE_TEST_RUN names one to use instead of a new one."""
    if named := os.environ.get("NEUROPROFILE_TEST_RUN"):
        return Path(named).resolve(strict=True)
    folder = tmp_path_factory.mktemp("quick") / "run"
    neuroprofile("run", "--preset", "quick", "--out", folder)
    return folder


@pytest.fixture
def run_copy(quick_run, tmp_path):
    """The quick run in another place, for a test to change."""
    return shutil.copytree(quick_run, tmp_path / "moved run")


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
