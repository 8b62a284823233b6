import numpy as np

from neuroprofile import Rotation, Translation, find_failures
from neuroprofile.arrays import ValueRange
from neuroprofile.study.benchmark_sets import derive_sets, split_parts

BYTES = ValueRange(0, 255, True)


def test_the_parts_split_every_row_once():
    parts = split_parts(1000, seed=0)
    assert [len(rows) for rows in parts.values()] == [200, 400, 400]
    assert sorted(np.concatenate(list(parts.values()))) == list(range(1000))
    assert not np.array_equal(parts["design"], split_parts(1000, seed=1)["design"])


def test_each_set_holds_what_its_name_says(toy, toy_split):
    net, images, labels = toy
    sets = derive_sets(
        net, toy_split, Rotation(step=10), {"translation": Translation()}, values=BYTES, seed=0, fill=0
    )
    rows = sets.inputs
    trace = sets.trace
    wrong = trace.predictions != labels[rows.source]
    share_wrong = rows.assign(wrong=wrong).groupby("set").wrong.mean().drop("noise")
    assert share_wrong.to_dict() == {
        name: float(name not in ("ordinary", "rotation_survivors")) for name in share_wrong.index
    }
    sources = rows.groupby("set").source.apply(list)
    assert sources["errors"] == [0] and max(sources["noise"]) < 0
    assert (
        sources["rotation_smallest"] == find_failures(net, images, labels, Rotation(step=10)).source.tolist()
    )
    assert len(sources["rotation_matched"]) == len(sources["rotation_survivors"]) > 10
    assert (trace[(rows["set"] == "rotation_confident").to_numpy()].probabilities.max(axis=1) > 0.9).all()
