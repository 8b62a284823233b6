import numpy as np
import pytest

from neuroprofile import Rotation, transform
from neuroprofile.changes.search import search
from neuroprofile.study.derived import survivors
from neuroprofile.study.fine_tuning import augmented_batches, mixed_batches, random_batches


def test_survivors_meet_the_failing_changes_and_stay_right(toy, toy_split):
    net = toy[0]
    found = search(net, toy_split, Rotation(direction="ccw"), fill=0)
    origin, angles, trace = survivors(net, found, fill=0, seed=0)
    assert len(origin) > 0.9 * len(found.table) > 10
    assert angles.equals(found.table.strength[angles.index]) and angles.index.is_unique
    assert np.array_equal(trace.predictions, toy_split.labels[origin.rows])
    turned = [
        transform(toy[1][[row]], rotate=angle)[0] for row, angle in zip(origin.rows, angles, strict=True)
    ]
    assert trace.logits == pytest.approx(net.trace(turned).logits)


def test_augmented_batches_keep_each_image_with_its_label():
    labels = np.arange(20)
    images = np.broadcast_to(labels[:, None, None, None], (20, 9, 9, 1))
    changed = augmented_batches(random_batches(images, labels, 0), [Rotation().grid((9, 9))], 0, 0)
    batch, truth = next(mixed_batches(random_batches(images, labels, 1), changed))
    assert batch[:, 4, 4, 0] == pytest.approx(truth)
    assert np.array_equal(batch[:64, 0, 0, 0], truth[:64])
    assert batch[64:, 0, 0, 0].sum() < 0.9 * truth[64:].sum()
