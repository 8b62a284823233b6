import pandas as pd
import pytest

from neuroprofile.study.agreement import noise_effect, rotation_agreement


def in_bag(noise):
    sets = {"train": [400, 500], "test": range(400, 501), "noise": noise}
    rows = [(name, 8, value) for name in sets for value in sets[name]] + [("noise", 0, 5000)]
    return pd.DataFrame(rows, columns=["set", "prediction", "distance"])


@pytest.mark.parametrize(("noise", "replicates"), [(636, False), (1100, True), (2500, False)])
def test_the_size_of_the_noise_effect_is_set_against_table_four(noise, replicates):
    effect = noise_effect(in_bag([noise] * 3), is_paper_data=True)
    assert effect == (8, 0.75, noise, 450, 495, 1180.1, replicates)


def test_other_data_has_no_paper_to_replicate_and_a_class_without_a_profile_no_effect():
    assert noise_effect(in_bag([636] * 3), is_paper_data=False).replicates is None
    assert noise_effect(in_bag([None] * 3), is_paper_data=True) is None


@pytest.mark.parametrize(("within", "verdict"), [(3, "fails"), (5, "partly"), (10, "holds")])
def test_table_eight_replicates_where_it_lies_among_the_seeds(within, verdict):
    printed = [-0.5] * within + [-0.9] * (10 - within)
    ranges = pd.DataFrame({"set": "rotation", "runs": 5, "lowest": -0.6, "highest": -0.4, "paper": printed})
    assert rotation_agreement(pd.concat([ranges, ranges.assign(set="noise")])) == (within, 10, verdict)


def test_table_eight_is_compared_at_its_own_precision():
    ranges = pd.DataFrame(
        {"set": "rotation", "runs": 5, "lowest": -0.999, "highest": [-0.99438, -0.9946], "paper": -0.994}
    )
    assert rotation_agreement(ranges) == (1, 2, "partly")
