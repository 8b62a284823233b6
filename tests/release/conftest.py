import os
import subprocess
import sys
from pathlib import Path

import pytest

from neuroprofile.study.builtin import DEBIAN_FOLDER, FOLDER_VARIABLE, cache_folder
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.stages import STAGES, concerns


@pytest.fixture(scope="session")
def call():
    """Run a program that must succeed, and return what it printed. An installed package finds the data too."""
    data = os.environ.get(FOLDER_VARIABLE) or (
        cache_folder() if any(cache_folder().glob("*")) else DEBIAN_FOLDER
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment[FOLDER_VARIABLE] = str(Path(data).expanduser().absolute())

    def run(*command, cwd=None):
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def neuroprofile(call):
    """Run the command of this environment in a folder."""
    return lambda line, cwd: call(Path(sys.executable).with_name("neuroprofile"), *line.split(), cwd=cwd)


@pytest.fixture(scope="session")
def finished_stages():
    """The manifest's records of a run, after checking that it went through every stage to its report."""

    def records(folder):
        manifest = RunManifest(folder)
        assert [name for name in STAGES if concerns(name, manifest.settings) != manifest.stands(name)] == []
        assert "</html>" in (folder / "report.html").read_text(encoding="utf-8")
        return manifest.records

    return records
