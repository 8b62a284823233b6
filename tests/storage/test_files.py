import hashlib
import subprocess
import sys

import numpy as np
import pytest

from neuroprofile.storage.archives import opened_archive, save_archive
from neuroprofile.storage.files import digest, read_json, write_json, written_whole


def test_a_file_appears_only_when_it_is_whole(tmp_path):
    path = tmp_path / "new folder" / "table.csv"
    with written_whole(path) as scratch:
        scratch.write_text("whole")
        assert scratch.suffix == ".csv"
        assert not path.exists()
    assert path.read_text() == "whole"


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), written_whole(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


WRITER = """
import sys
from neuroprofile.storage.files import written_whole
with written_whole(sys.argv[1]) as scratch:
    scratch.write_text("half")
    print(scratch, flush=True)
    input()
"""


def test_a_scratch_file_is_spared_while_its_writer_lives_and_removed_once_it_is_killed(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "table.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        scratch = tmp_path / writer.stdout.readline().strip()
        write_json(tmp_path / "notes.json", {})
        assert scratch.read_text() == "half"
        writer.kill()
    assert scratch.exists()
    (tmp_path / "download.partial").write_text("the user's own")
    write_json(tmp_path / "notes.json", {})
    assert sorted(each.name for each in tmp_path.iterdir()) == ["download.partial", "notes.json"]


def test_two_writers_of_one_file_do_not_share_a_scratch_file(tmp_path):
    path = tmp_path / "table.csv"
    with written_whole(path) as outer:
        outer.write_text("outer")
        with written_whole(path) as inner:
            inner.write_text("inner")
        assert path.read_text() == "inner"
    assert path.read_text() == "outer"


def test_json_comes_back_and_damage_names_the_file(tmp_path):
    path = tmp_path / "notes.json"
    write_json(path, {"angle": "30°"})
    assert read_json(path) == {"angle": "30°"}
    path.write_bytes(path.read_bytes()[:8])
    with pytest.raises(ValueError, match=r"notes\.json is damaged"):
        read_json(path)


def test_a_folders_digest_follows_visible_names_and_contents(tmp_path):
    (tmp_path / "cats").mkdir()
    picture = tmp_path / "cats" / "a.png"
    picture.write_bytes(b"one")
    assert digest(picture) == hashlib.sha256(b"one").hexdigest()
    first = digest(tmp_path)
    (tmp_path / ".DS_Store").write_bytes(b"hidden")
    assert digest(tmp_path) == first
    picture.write_bytes(b"two")
    edited = digest(tmp_path)
    picture.parent.rename(tmp_path / "dogs")
    assert len({first, edited, digest(tmp_path)}) == 3


@pytest.fixture
def archive(tmp_path):
    save_archive(tmp_path / "saved.npz", "suite", 2, {"angles": np.arange(3)})
    return tmp_path / "saved.npz"


@pytest.mark.parametrize("version", [2, 3])
def test_an_archive_opens_in_its_own_and_later_versions(archive, version):
    with opened_archive(archive, "suite", version) as arrays:
        assert arrays["angles"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("kind", "version", "message"),
    [
        ("monitor", 2, "is not a monitor file"),
        ("suite", 1, "Upgrade"),
        ("suite", 2, "lacks the array 'shifts'"),
    ],
)
def test_an_archive_that_does_not_fit_is_refused(archive, kind, version, message):
    with pytest.raises(ValueError, match=message), opened_archive(archive, kind, version) as arrays:
        arrays["shifts"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "cannot be read as a suite file"),
        (lambda path: np.savez(path, format=np.array([{}])), "cannot be read as a suite file"),
    ],
    ids=["deleted", "cut short", "pickled"],
)
def test_a_damaged_archive_is_refused(archive, damage, message):
    damage(archive)
    with pytest.raises(ValueError, match=message), opened_archive(archive, "suite", 2):
        pass
