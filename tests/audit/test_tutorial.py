import pytest

from neuroprofile.runs.stages import code_cells


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_tutorial_ends_with_a_threshold_that_does_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(code_cells("tutorial")), names)
    plain, turned = names["result"].to_dict("records")
    assert plain["wrong if accepted"] <= 0.02 < plain["wrong"] and plain["accepted"] > 0.5
    assert turned["accepted"] < plain["accepted"]
