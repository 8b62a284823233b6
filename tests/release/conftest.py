import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from neuroprofile.study.builtin import DEBIAN_FOLDER, FOLDER_VARIABLE, cache_folder
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.stages import STAGES, concerns

CHECKOUT = Path(__file__).parents[2]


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


@pytest.fixture(scope="module")
def repository(call, tmp_path_factory):
    """The working tree, uncommitted edits included, as the one commit of a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    names = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in names.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "--all"], [*author, "commit", "--message", "Snapshot"]):
        call("git", *step, cwd=folder)
    return folder
