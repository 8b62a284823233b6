import pytest

from neuroprofile.serving.sources import source_hashes
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.settings import preset_settings


def test_the_reason_to_run_a_stage(folder, by_hand):
    by_hand("01_train")
    manifest = RunManifest(folder)
    assert manifest.why_run("02_extract", manifest.settings) == "not run yet"
    assert manifest.why_run("01_train", manifest.settings | {"epochs": 2}) == "epochs changed"
    assert manifest.why_run("01_train", manifest.settings).endswith("it was run by hand")


def test_a_users_file_counts_by_its_content_and_not_its_place(tmp_path):
    def hashes(name, content):
        (tmp_path / name).write_text(content)
        return source_hashes(preset_settings("quick") | {"model": str(tmp_path / name)})

    assert hashes("a.keras", "one") == hashes("b.keras", "one") != hashes("a.keras", "two")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"name": "a web app"}', "not written by neuroprofile"),
        ("[]", "not written by"),
        ("{", "damaged"),
    ],
)
def test_another_programs_manifest_is_refused(tmp_path, content, message):
    (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        RunManifest(tmp_path)
