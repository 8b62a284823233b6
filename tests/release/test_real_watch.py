"""The watch's targets, on the figures of benchmarks/watch.py. Each is a mean over shuffles of a stream."""

import os
import sys
from pathlib import Path

import pytest

from neuroprofile.stats.acceptance import safe_threshold

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif("NEUROPROFILE_REAL" not in os.environ, reason="NEUROPROFILE_REAL is not set."),
]
ALLOWED_FOR_DELAY = 20  # wrong predictions: 1% of a stream of 2,000


@pytest.fixture(scope="module")
def benchmark():
    import watch

    return watch


@pytest.fixture(scope="module")
def models(benchmark, tmp_path_factory):
    return list(benchmark.deployments(tmp_path_factory.mktemp("streams")))


@pytest.fixture(scope="module")
def shifts(benchmark, models):
    table = benchmark.shifts(models)
    print(table.round(3).to_string())
    assert len(table) == 20
    return table


def test_clean_streams_are_accepted_without_alarms(benchmark, models):
    table = benchmark.clean_streams(models)
    print(table.round(3).to_string())
    assert table.false_alarm.max() <= 0.05
    assert table.coverage["ResNet-20"] >= 0.8 and table.wrong["ResNet-20"] <= 0.02


def test_a_shift_lets_few_errors_through_with_or_without_labels(shifts):
    assert shifts[["excess", "excess_labelled"]].max(axis=None) <= ALLOWED_FOR_DELAY


def test_an_alarm_lasts_as_long_as_its_shift(shifts):
    assert shifts.alarm_ends.max() <= 0.1 and shifts.recovers_after.max() <= 500


def test_100_labels_restore_most_of_the_best_coverage(shifts):
    rows = shifts.loc["ResNet-20"].drop("CIFAR-100")
    assert (rows.coverage_labelled / rows.oracle).min() >= 0.6


def test_adapting_keeps_the_errors_near_the_target_under_corruptions(shifts):
    rows = shifts.loc["ResNet-20"].drop(["CIFAR-100", "1 in 6 OOD"])
    assert (rows.wrong_adapted * rows.coverage_adapted).sum() / rows.coverage_adapted.sum() <= 0.025
    assert rows.coverage_adapted.sum() >= 0.7 * rows.oracle.sum()


def test_the_interval_from_100_labels_holds_and_is_worth_nearly_200(benchmark, models):
    table = benchmark.intervals(models)
    print(table.round(3).to_string())
    # Among 26 streams, 200 draws put some under 93% by chance. Those must reach it in 800 fresh draws.
    for name, stream in table.index[table.watch_holds < 0.93]:
        model = next(model for model in models if model.name == name)
        rows = model.shifted.get(stream, model.usual)
        again = benchmark.intervals([model._replace(usual=rows, shifted={})], range(200, 1000))
        assert again.watch_holds.item() >= 0.93, (name, stream)
    cifar = table.loc["ResNet-20"].drop("CIFAR-100")
    assert (cifar.watch_width < cifar.ppi_width).all()
    assert cifar.watch_width.mean() <= 1.05 * cifar.wilson_200_width.mean()


def test_the_fixed_threshold_holds_as_often_as_it_says(models):
    usual = models[0].usual
    n_misses = 0
    for seed in range(200):
        drawn = usual.sample(2500, replace=True, random_state=seed)
        threshold = safe_threshold(drawn.risk.to_numpy(), drawn.wrong.to_numpy(), 0.02) or 0
        n_misses += usual.wrong[usual.risk <= threshold].mean() > 0.02
    assert n_misses <= 10


def test_memory_is_flat_over_a_million_rows(benchmark, models):
    costs = benchmark.costs(models[0])
    print(costs)
    # The history is still filling. Keeping one byte of each row would add 900 kB.
    assert costs["kB after 1,000,000 rows"] - costs["kB after 100,000 rows"] <= 250
