import pandas as pd
import pytest

from neuroprofile.study.agreement import compare_with_seeds, noise_effect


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


def test_the_paper_and_this_run_meet_the_same_intervals_at_the_printed_precision():
    ranges = pd.DataFrame(
        {
            "set": "rotation",
            "class": range(4),
            "predicted_low": [-0.6, -0.6, -0.999, None],
            "predicted_high": [-0.4, -0.4, -0.99438, None],
            "paper": [-0.5, -0.9, -0.994, -0.5],
        }
    )
    ranges = pd.concat([ranges, ranges.assign(set="noise")])
    tests = ranges[["set", "class"]].assign(cliffs_delta=[-0.3, -0.45, -0.9934, -0.5] * 2)
    compared = compare_with_seeds(ranges, tests)
    assert compared.paper_inside.tolist() == [True, False, True]
    assert compared.own_inside.tolist() == [False, True, False]
    assert compare_with_seeds(ranges.drop(columns=["predicted_low", "predicted_high"]), tests).empty
