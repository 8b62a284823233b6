import pytest

from neuroprofile.study.stages import STAGES, needs, select_stages


def test_every_stage_runs_by_default():
    assert select_stages(None) == sorted(STAGES)


@pytest.mark.parametrize(
    ("selection", "numbers"),
    [("01-03,05", [1, 2, 3, 5]), ("5, 2", [2, 5]), ("02-03,03-04", [2, 3, 4]), ("03_density", [3])],
)
def test_a_selection_runs_in_order_and_once(selection, numbers):
    assert [int(name[:2]) for name in select_stages(selection)] == numbers


@pytest.mark.parametrize(
    ("selection", "message"),
    [("99", "no stage '99'"), ("", "no stage ''"), ("01-", "no stage ''"), ("03-01", "run backwards")],
)
def test_a_bad_selection_is_refused(selection, message):
    with pytest.raises(ValueError, match=message):
        select_stages(selection)


def test_a_stage_needs_all_that_it_reads_through_others():
    assert needs("08_monitor") == ["01_train", "02_extract", "03_density"]
    assert all(earlier < name for name in STAGES for earlier in needs(name))
