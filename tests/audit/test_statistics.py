import numpy as np
import pandas as pd
import pytest
from scipy import stats

from neuroprofile.audit.outcomes import stratified_mask
from neuroprofile.data.dataset import Split
from neuroprofile.images.resampling import fill_for
from neuroprofile.stats import acceptance, robustness, slices
from neuroprofile.stats.estimates import paired_difference, share


def test_copies_of_one_image_do_not_narrow_an_interval():
    generator = np.random.default_rng(0)
    first, second = generator.random((2, 200)) < 0.8
    sources = np.tile(np.arange(200), 4)
    assert share(np.tile(first, 4), sources) == share(first)
    once = paired_difference(first, second, np.arange(200))
    assert paired_difference(np.tile(first, 4), np.tile(second, 4), sources)[:3] == pytest.approx(once[:3])


@pytest.mark.parametrize(("n", "gained", "lost"), [(200, 30, 12), (30, 0, 0)])
def test_a_paired_interval_is_bonett_and_prices(n, gained, lost):
    first, second = np.arange(n) < gained, np.arange(n) >= n - lost
    up, down = (gained + 1) / (n + 2), (lost + 1) / (n + 2)
    half = stats.norm.ppf(0.975) * np.sqrt((up + down - (up - down) ** 2) / (n + 2))
    expected = (gained - lost) / n, up - down - half, up - down + half
    assert paired_difference(first, second, np.arange(n))[:3] == pytest.approx(expected)


@pytest.mark.parametrize(("colour", "fill"), [((0, 255, 0), "reflect"), ((255, 255, 255), 255)])
def test_a_coloured_background_is_not_continued_in_black(colour, fill):
    images = np.full((5, 9, 9, 3), colour, np.uint8)
    images[:, 3:6, 3:6] = 77
    assert fill_for(images) == fill


def test_a_sample_of_easy_images_does_not_flatter_a_change():
    # Half of all images are right. The change spoils one in four of those, and the sample holds mostly such.
    unchanged = pd.DataFrame({"change": "unchanged", "right": [True, False] * 10, "strength": 0.0})
    changed = pd.DataFrame({"change": "blur", "was_right": [True] * 8 + [False] * 2, "strength": 1.0})
    changed["right"] = [True] * 6 + [False] * 4
    outcomes = pd.concat([unchanged.assign(was_right=unchanged.right), changed]).reset_index(names="group")
    outcomes = outcomes.assign(label=0, prediction=1 - outcomes.right)
    assert robustness.by_strength(outcomes).accuracy.tolist() == [0.5, 0.375]
    assert robustness.by_class(outcomes)[["accuracy", "blur", "taken_for"]].iloc[0].tolist() == [
        0.5,
        0.375,
        1,
    ]
    assert robustness.by_family(outcomes)[["accuracy", "drop"]].iloc[0].tolist() == [0.6, 0.2]


def test_a_weak_spot_is_described_by_the_trait_that_sets_it_apart():
    generator = np.random.default_rng(0)
    traits = pd.DataFrame(generator.normal(size=(2000, 3)), columns=["brightness", "contrast", "sharpness"])
    members = [traits.contrast.to_numpy() + generator.normal(size=2000) < -1, np.arange(2000) < 500]
    described = slices.typical_traits(traits, members)
    assert described.typical_trait[0] == "contrast"
    assert described.typical_median[0] == np.median(traits.contrast[members[0]]) < described.others_median[0]
    assert described.iloc[1].isna().all()


@pytest.mark.parametrize("max_error", acceptance.MAX_ERRORS)
def test_the_fewest_images_that_show_a_rate(max_error):
    n = acceptance.fewest_to_show(max_error)
    assert acceptance.safe_threshold(np.arange(n), np.zeros(n, bool), max_error) == n - 1
    assert acceptance.safe_threshold(np.arange(n - 1), np.zeros(n - 1, bool), max_error) is None


def test_a_failure_slips_only_past_every_check():
    rows = pd.DataFrame(
        [
            (True, 1, 0, 1),
            (False, 0.5, 0, 1),
            (False, 1, 0.9, 1),
            (False, 1, 0, 0.01),
            (False, 1, 0, 1),
            (False, 1, 0, np.nan),
        ],
        columns=["right", "confidence", "risk", "p_value"],
    )
    assert acceptance.slipping(rows, 0.1, 0.05).query("unflagged").index.tolist() == [4, 5]


@pytest.mark.parametrize("seed", range(5))
def test_samples_keep_every_class(seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(4), [200, 31, 8, 2]))
    for part in (0.1, 0.5, 0.7):
        counts = np.bincount(labels[stratified_mask(labels, part, seed)], minlength=4)
        assert counts == pytest.approx(part * np.bincount(labels), abs=1)
    assert np.bincount(Split(labels, labels, labels).evenly_by_class(50, seed).labels).tolist() == [
        20,
        20,
        8,
        2,
    ]
