"""What several of the study's notebooks draw in the same way."""

import pandas as pd
from matplotlib.figure import Figure

from neuroprofile.plots.charts import heat_maps
from neuroprofile.stats.effect_sizes import SIZE_LIMITS
from neuroprofile.study.names import display_name

# Reference lines for Cliff's delta: no effect, and the value beyond which an effect counts as large.
DELTA_MARKS = (0, -SIZE_LIMITS["medium"])


def auroc_heat_map(results: pd.DataFrame) -> Figure:
    """A heat map of the column "auroc", by "detector" and "set".

    The set "mean" comes first, and the detector with the highest mean is on top.
    """
    matrix = results.pivot(index="detector", columns="set", values="auroc")
    sets = list(dict.fromkeys(["mean", *results["set"]]))
    matrix = matrix[sets].sort_values("mean", ascending=False)
    matrix = matrix.rename(index=display_name, columns=display_name)
    matrix = matrix.rename_axis(index=None, columns=None)
    return heat_maps({"": matrix}, spec=".3f", limits=(0.5, 1), label="AUROC")
