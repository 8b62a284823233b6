"""What a monitor's p-values cannot promise, in words."""

import math
from collections.abc import Iterator

import numpy as np

from neuroprofile.profiles.monitor import Monitor
from neuroprofile.study.shown import listed


def monitor_caveats(monitor: Monitor, rate: float, titles: list[str]) -> Iterator[str]:
    if (held := monitor.calibration_) is None:
        return

    def named(classes: np.ndarray) -> str:
        return "every class" if len(classes) == len(titles) else listed(titles[k] for k in classes)

    if len(held.pooled_classes):
        yield (
            f"There are under {held.min_class_size} calibration images for {named(held.pooled_classes)}. Their "
            "p-values come from all classes pooled, with no false-alarm guarantee for the class itself."
        )
    ranked_among = np.where(held.counts < held.min_class_size, held.counts.sum(), held.counts)
    if len(deaf := np.flatnonzero(1 / (ranked_among + 1) > rate)):
        yield (
            f"At a false-alarm rate of {rate:g}, nothing can be flagged for {named(deaf)}: that takes "
            f"{math.ceil(1 / rate) - 1:,} calibration images."
        )
