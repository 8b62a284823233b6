"""The watch's targets, on the figures of benchmarks/watch.py."""

import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif("NEUROPROFILE_REAL" not in os.environ, reason="NEUROPROFILE_REAL is not set."),
]
STRANGE = ["pixelation", "speckles", "hue", "motion blur", "posterising"]


@pytest.fixture(scope="module")
def cifar():
    import watch

    table, facts = watch.cifar()
    print(table.round(3).to_string(), facts, sep="\n")
    return table, facts


@pytest.fixture(scope="module")
def pacs():
    import watch

    streams, contest = watch.pacs()
    print(streams.round(3).to_string(), watch.by_target(contest).round(3).to_string(), sep="\n")
    return streams


def test_unchanged_images_are_accepted_without_alarms(cifar):
    table, facts = cifar
    assert table.accepted["unchanged"] >= 0.8 and table.wrong["unchanged"] <= 0.02
    assert table.high["unchanged"] - table.low["unchanged"] <= 0.02
    assert facts["false alarms"] <= 0.05 and facts["other alarms, class by class"] == 0


def test_strange_changes_keep_the_errors_near_the_target(cifar):
    rows = cifar[0].loc[STRANGE]
    assert (rows.wrong * rows.accepted).sum() / rows.accepted.sum() <= 0.025
    assert rows.accepted.sum() >= 0.7 * rows.best.sum()


def test_a_fall_of_15_points_rings_within_200_images(cifar):
    table = cifar[0].drop("some CIFAR-100")  # which takes longer, as docs/watch.md says
    assert table.alarm[table.accuracy <= table.accuracy["unchanged"] - 0.14].max() <= 200


def test_strangers_are_not_accepted(cifar):
    assert (
        cifar[0].accepted[["CIFAR-100", "textures", "noise"]].max() <= 0.05
        and cifar[0].fixed["noise"] <= 0.01
    )


def test_the_fixed_threshold_holds_as_often_as_it_says(cifar):
    assert cifar[1]["thresholds that miss"] <= 0.05


def test_other_domains_than_photographs(pacs):
    rows = pacs.loc["photo"].drop("photo")
    assert ((rows.wrong <= 0.07) | ((rows.accepted <= 0.03) & (rows.latest_alarm <= 200))).all()
    assert rows.accepted["art_painting"] >= 0.5 * rows.best["art_painting"]


def test_the_interval_holds_in_other_domains(pacs):
    rows = pacs[[source != target for source, target in pacs.index]]
    assert rows.accuracy.between(rows.low, rows.high).sum() >= 11
