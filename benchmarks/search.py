"""The failure search beside Foolbox's SpatialAttack: one model, the same 2,000 test images, the same 61 angles."""

import numpy as np
from _common import run_from_arguments, show_ratio, timed

from neuroprofile import Rotation, find_failures
from neuroprofile.models.keras import tf

IMAGES, FOOLBOX_BATCH = 2000, 500


def main() -> None:
    import foolbox  # after our import of TensorFlow, so that both run with the same settings

    run = run_from_arguments(__doc__, "02_extract")
    net, testing, values = run.classifier(), run.split("test"), run.dataset.values
    images, labels = np.array(testing.images[:IMAGES]), np.array(testing.labels[:IMAGES])
    right = net.predict(images) == labels

    # Foolbox gets the same compiled forward pass, and batches of a size that suits it.
    read = net.backend.reader(net._reader(images.shape[1:]).plan)
    forward = tf.function(lambda batch: read(net.preprocess.normalised(batch)).logits, autograph=False)
    model = foolbox.TensorFlowModel(forward, bounds=(values.low, values.high))
    attack = foolbox.attacks.SpatialAttack(
        max_translation=0, num_translations=1, max_rotation=30, num_rotations=61
    )

    def theirs() -> np.ndarray:
        parts = [slice(start, start + FOOLBOX_BATCH) for start in range(0, len(images), FOOLBOX_BATCH)]
        return np.concatenate(
            [attack(model, tf.constant(images[p], tf.float32), tf.constant(labels[p]))[2] for p in parts]
        )

    foolbox_seconds, fooled = timed(theirs, 2)
    exact_seconds, exact = timed(lambda: find_failures(net, images, labels, Rotation()))
    fast_seconds, fast = timed(lambda: find_failures(net, images, labels, Rotation(), approximate=True))
    both = exact.merge(fast, on="source")
    print(f"failing images: Foolbox {(fooled & right).sum()}, exact {len(exact)}, approximate {len(fast)}")
    show_ratio("Foolbox / exact", foolbox_seconds, exact_seconds)
    show_ratio("Foolbox / approximate", foolbox_seconds, fast_seconds)
    print(f"approximate finds {len(both) / len(exact):.2%} of the exact search's images")
    close = (both.rotate_x - both.rotate_y).abs() <= 2
    print(f"its angle is within 2 degrees for {close.sum() / len(exact):.2%} of them")


if __name__ == "__main__":
    main()
