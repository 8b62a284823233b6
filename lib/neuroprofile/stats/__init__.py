"""Two-sample tests, effect sizes, intervals and detection metrics.

docs/study-library.md describes the public names below.
"""

from typing import TYPE_CHECKING

from neuroprofile.lazy import lazy_exports

# ruff: noqa: F401
if TYPE_CHECKING:
    from neuroprofile.stats.by_class import (
        MIN_IMAGES,
        class_deltas,
        compare_sets,
        describe_neurons,
        relative_distances,
        share_inside,
        share_passing,
        summarise,
        threshold,
    )
    from neuroprofile.stats.detection import apfd, auroc, false_alarm_table, wrong_or_right
    from neuroprofile.stats.estimates import paired_difference, share

__getattr__, __dir__, __all__ = lazy_exports(__name__)
