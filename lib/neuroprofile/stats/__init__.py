"""Two-sample tests, effect sizes and detection metrics."""

from neuroprofile.stats.detection import auroc, contest, paired_share_difference, share_of, wrong_or_right
from neuroprofile.stats.false_alarms import false_alarm_table
from neuroprofile.stats.normality import describe_neurons
from neuroprofile.stats.passing import relative_distances, share_passing
from neuroprofile.stats.tables import MIN_IMAGES, class_deltas, compare_sets, share_inside, summarise
from neuroprofile.stats.two_sample import small_sample_rejections

__all__ = [
    "MIN_IMAGES",
    "auroc",
    "class_deltas",
    "compare_sets",
    "contest",
    "describe_neurons",
    "false_alarm_table",
    "paired_share_difference",
    "relative_distances",
    "share_inside",
    "share_of",
    "share_passing",
    "small_sample_rejections",
    "summarise",
    "wrong_or_right",
]
