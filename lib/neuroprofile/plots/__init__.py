"""The seaborn theme, the charts that are drawn more than once, and what the HTML pages share.

docs/study-library.md describes the public names below.
"""

from typing import TYPE_CHECKING

from neuroprofile.lazy import lazy_exports

# ruff: noqa: F401
if TYPE_CHECKING:
    from neuroprofile.arrays import evenly
    from neuroprofile.display import BLUE, GREY, INK, RED, SKY, for_display, log_edges, short
    from neuroprofile.plots.charts import MOST_ROWS, confusion_shares, dots, heat_maps, lines
    from neuroprofile.plots.theme import WIDTH, legend_above, panels, unless_empty

__getattr__, __dir__, __all__ = lazy_exports(__name__)
