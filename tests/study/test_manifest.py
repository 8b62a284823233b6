import pytest

from neuroprofile.study.manifest import Manifest, result_hash, source_hashes
from neuroprofile.study.settings import preset_settings

FIRST_THREE = ("01_train", "02_extract", "03_density")


@pytest.fixture
def manifest(folder, by_hand):
    for name in FIRST_THREE:
        by_hand(name)
    return Manifest(folder)


def test_the_earliest_missing_stage_is_named(folder, by_hand):
    assert Manifest(folder).first_missing(("03_density",)) == "01_train"
    by_hand("01_train")
    assert Manifest(folder).first_missing(("03_density",)) == "02_extract"
    assert Manifest(folder).first_missing(("01_train",)) is None


def test_a_new_result_makes_the_stages_after_it_stale(manifest):
    assert [manifest.stands(name) for name in FIRST_THREE] == [True, True, True]
    manifest.records["02_extract"]["result"] = "another"
    assert [manifest.stands(name) for name in FIRST_THREE] == [True, True, False]


def test_a_stale_stage_makes_its_readers_stale(manifest):
    manifest.records["02_extract"]["inputs"] = None
    assert manifest.first_missing(("03_density",)) == "02_extract"


def test_the_reason_to_run_a_stage(manifest):
    assert manifest.why_run("04_derive_data", manifest.settings) == "not run yet"
    assert manifest.why_run("03_density", manifest.settings | {"c": 2.0}) == "c changed"
    assert manifest.why_run("03_density", manifest.settings) == "last run by hand"


def test_figures_and_the_bytes_of_the_model_are_no_part_of_a_result():
    files = {"data/dataset.json": "a", "model.keras": "b", "figures/examples.png": "c"}
    result = result_hash("01_train", files)
    assert result_hash("01_train", files | {"model.keras": "x", "figures/examples.png": "y"}) == result
    assert result_hash("01_train", files | {"data/dataset.json": "x"}) != result


def test_a_users_file_counts_by_its_content_and_not_its_place(tmp_path):
    def hashes(name, content):
        (tmp_path / name).write_text(content)
        return source_hashes("01_train", preset_settings("quick") | {"model": str(tmp_path / name)})

    assert hashes("a.keras", "one") == hashes("b.keras", "one") != hashes("a.keras", "two")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"name": "a web app"}', "not written by a neuroprofile run"),
        ("[]", "not written by"),
        ("{", "damaged"),
    ],
)
def test_another_programs_manifest_is_refused(tmp_path, content, message):
    (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        Manifest(tmp_path)
