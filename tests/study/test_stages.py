import pytest

from neuroprofile.study.resources import PACKAGE
from neuroprofile.study.settings import KNOWN
from neuroprofile.study.stages import STAGES, later_than, select_stages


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


def test_later_stages_include_those_that_read_through_others():
    assert later_than("01_train") == [name for name in STAGES if name[0].isdigit()][1:]
    assert later_than("03_density")[:3] == ["04_derive_data", "05_stats", "06_figures"]


@pytest.mark.parametrize("spec", STAGES.values(), ids=STAGES)
def test_a_stage_reads_earlier_stages_and_is_the_only_writer_of_its_outputs(spec):
    assert all(source in STAGES and source < spec.name for source in spec.inputs)
    for output in spec.outputs:
        assert [other.name for other in STAGES.values() if other.declares(output)] == [spec.name], output


@pytest.mark.parametrize("spec", STAGES.values(), ids=STAGES)
def test_a_stage_names_real_settings_and_code(spec):
    assert set(spec.settings) <= set(KNOWN)
    assert [path for path in spec.code if not (PACKAGE / path).exists()] == []
