"""The small handwritten digits that come with scikit-learn."""

import numpy as np

from neuroprofile.data.image_set import ImageSet


def load_digits() -> tuple[ImageSet, ImageSet]:
    """Training and test sets of 8 x 8 images with values 0 to 16: always the same stratified 60/40 split."""
    # Imported here because scikit-learn takes seconds to load.
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    images, labels = digits.images.astype(np.uint8)[..., None], digits.target.astype(np.int64)
    train, test = (
        ImageSet(images[rows], labels[rows], [str(digit) for digit in range(10)])
        for rows in model_selection.train_test_split(
            np.arange(len(labels)), test_size=0.4, stratify=labels, random_state=0
        )
    )
    return train, test
