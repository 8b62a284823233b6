import gc
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from neuroprofile import Trace
from neuroprofile.study import Benchmark, BenchmarkSets


class SmallGap:
    def score(self, trace):
        return -trace.logit_gap


def with_gaps(gaps):
    gaps = np.array(gaps, float)
    return Trace(gaps[:, None], np.column_stack([gaps, np.zeros(len(gaps))]))


def sets_of(**gaps):
    names = [name for name in gaps for _ in gaps[name]]
    inputs = pd.DataFrame({"set": names, "source": range(len(names))})
    return BenchmarkSets(inputs=inputs, trace=with_gaps(np.concatenate(list(gaps.values()))))


SETS = sets_of(
    ordinary=[8, 5, 2], errors=[3, 0.5], noise=[0.1], rotation_matched=[4, 9], rotation_survivors=[6]
)
HELD_OUT = with_gaps(range(1, 20))


def test_aurocs_and_flags_equal_a_count_by_hand():
    benchmark = Benchmark(SETS, HELD_OUT)
    benchmark.add({"gap": SmallGap()})
    names = ["errors", "noise", "rotation_matched"]
    aurocs = benchmark.aurocs(names, reference="gap", seed=0).set_index("set").auroc
    # The matched failures are told from the survivors, and are no part of the mean.
    assert aurocs.to_dict() == pytest.approx(
        {"errors": 5 / 6, "noise": 1, "rotation_matched": 0.5, "mean": 11 / 12}
    )
    shares = benchmark.flagged_shares(names).gap
    assert shares.to_dict() == {"errors": 0.5, "noise": 1, "rotation_matched": 0, "mean": 0.75}


def test_tuning_maximises_the_mean_auroc_of_the_main_sets():
    scores = np.random.default_rng(0).random(len(SETS.inputs))
    errors = roc_auc_score([0, 0, 0, 1, 1], scores[:5])
    noise = roc_auc_score([0, 0, 0, 1], scores[[0, 1, 2, 5]])
    assert SETS.mean_auroc(scores) == pytest.approx((errors + noise) / 2)
    assert np.isnan(sets_of(ordinary=[1, 2]).mean_auroc(scores[:2]))


def test_only_the_detectors_to_keep_stay_in_memory():
    detectors = {"kept": SmallGap(), "other": SmallGap()}
    references = {name: weakref.ref(detector) for name, detector in detectors.items()}
    benchmark = Benchmark(SETS, HELD_OUT, keep=["kept"])
    benchmark.add(detectors)
    del detectors
    assert [name for name in references if references[name]()] == ["kept"]
    assert benchmark.flaggers["kept"](with_gaps([0.5, 1.5])).tolist() == [True, False]


def test_apfd_ranks_a_set_together_with_its_negatives():
    sets = sets_of(
        ordinary=[8, 5, 2], errors=[3, 0.5], noise=[0.1], rotation_matched=[1], rotation_survivors=[0]
    )
    benchmark = Benchmark(sets, HELD_OUT)
    benchmark.add({"gap": SmallGap()})
    errors = 1 - (1 + 3) / (5 * 2) + 1 / 10  # they come first and third of five
    noise = 1 - 1 / 4 + 1 / 8
    measured = [benchmark.apfd("gap", name) for name in ("errors", "mean", "rotation_matched")]
    assert measured == pytest.approx([errors, (errors + noise) / 2, 1 - 2 / 2 + 1 / 4])
    assert np.isnan(benchmark.apfd("gap", "rotation_random"))


def test_the_baselines_free_their_copies_of_the_training_set_at_once():
    generator = np.random.default_rng(0)
    labels = np.arange(4000) % 2

    def traced(n):
        return Trace(generator.random((n, 64), np.float32), generator.random((n, 2)))

    train = traced(len(labels))
    sets = BenchmarkSets(inputs=SETS.inputs, trace=traced(len(SETS.inputs)))
    benchmark = Benchmark(sets, traced(20), keep=["neighbours"])
    gc.disable()  # a cycle of references would otherwise be freed by luck
    tracemalloc.start()
    try:
        benchmark.add_baselines(train, labels, sets, fast=False)
        held = tracemalloc.take_snapshot().traces
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sum(block.size >= train.activations.nbytes for block in held) == 1  # that of "neighbours"
    assert benchmark.tuning().baseline.tolist() == list(benchmark.scores)
