import numpy as np
import pandas as pd

from neuroprofile.study.searches import failure_curves


def test_failure_curves_count_each_image_from_its_mildest_failure():
    failures = pd.DataFrame({"label": [0, 0, 1], "strength": [1.0, -3.0, 2.0]})
    curves = failure_curves(failures, np.array([0, 0, 0, 0, 1]), np.array([1, -1, 2, -2, 3, -3]))
    assert curves.pivot(index="class", columns="strength", values="failure_rate").to_numpy().tolist() == [
        [0, 0.2, 0.4, 0.6],
        [0, 0.25, 0.25, 0.5],
        [0, 0, 1, 1],
    ]
