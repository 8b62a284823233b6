import numpy as np

from neuroprofile.arrays import child_seed, sample_rows


def test_child_seeds_are_those_of_published_runs():
    assert [child_seed(0, use) for use in ("train subset", "training")] == [1888480846, 1338125837]


def test_each_master_seed_and_use_has_its_own_31_bit_seed():
    seeds = {child_seed(master, use) for master in range(50) for use in ("noise", "training")}
    assert len(seeds) == 100
    assert all(0 <= seed < 2**31 for seed in seeds)


def test_a_sample_keeps_the_order_and_follows_the_seed():
    rows = np.arange(200, 100, -1)
    sample = sample_rows(rows, 10, seed=1).tolist()
    assert len(sample) == 10
    assert sample == [row for row in rows if row in sample]
    assert sample == sample_rows(rows, 10, seed=1).tolist() != sample_rows(rows, 10, seed=2).tolist()


def test_no_size_or_too_large_a_size_keeps_every_row():
    for size in (None, 3, 4):
        assert sample_rows(np.array([7, 5, 6]), size, seed=0).tolist() == [7, 5, 6]
