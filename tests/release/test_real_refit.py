"""The targets of `Audit.refit`, on the figures of benchmarks/refit.py."""

import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif("NEUROPROFILE_REAL" not in os.environ, reason="NEUROPROFILE_REAL is not set."),
]


@pytest.fixture(scope="module")
def draws():
    import refit

    table = refit.pacs()
    print(table.round(3).to_string(), table.groupby("domain").mean().round(3).to_string(), sep="\n")
    return table


def test_the_refitted_risk_ranks_the_errors_of_every_domain(draws):
    assert draws.auroc.min() >= 0.93


def test_half_of_the_correct_predictions_are_accepted_within_the_target(draws):
    assert draws.groupby("domain").correct_accepted.mean().min() >= 0.5
    assert draws.groupby("domain").wrong.mean().max() <= 0.1
    # A threshold may miss for 5% of the draws. More than 2 misses in 15 then have a chance under 4%.
    assert (draws.wrong > 0.1).sum() <= 2


def test_a_random_sample_is_not_taken_for_a_selection(draws):
    assert draws.guaranteed.all()
