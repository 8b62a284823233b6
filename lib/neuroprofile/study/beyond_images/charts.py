"""The figures that both notebooks/beyond_images.ipynb and the study's report show."""

import pandas as pd
from matplotlib.figure import Figure

from neuroprofile.plots.charts import dots
from neuroprofile.stats.by_class import MIN_IMAGES
from neuroprofile.study.beyond_images.verdicts import CHANCE
from neuroprofile.study.charts import DELTA_MARKS
from neuroprofile.study.names import display_name


def beyond_deltas_chart(tests: pd.DataFrame) -> Figure:
    """Cliff's delta with its interval, from `BeyondImages.tests`. A set with too few inputs in a class has no dot."""
    judged = tests[(tests.n_other >= MIN_IMAGES) & (tests.n_train >= MIN_IMAGES)]
    points = judged.assign(
        title=judged.network + ": " + judged.class_name.str.lower(),
        low=judged.delta_low,
        high=judged.delta_high,
    )
    label = "Cliff's delta of the training inputs against the set"
    return dots(points, row="title", value="cliffs_delta", hue="set", marks=DELTA_MARKS, label=label)


def beyond_detection_chart(detection: pd.DataFrame) -> Figure:
    """The AUROC of the distance and of confidence with their intervals, from `BeyondImages.detection`."""
    points = detection.assign(
        title=detection.network + ": " + detection["set"],
        detector=detection.detector.map(display_name),
        low=detection.auroc_low,
        high=detection.auroc_high,
    )
    label = "AUROC of wrong against right predictions"
    return dots(points, row="title", value="auroc", hue="detector", marks=(CHANCE,), label=label)
