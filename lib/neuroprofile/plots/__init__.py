"""Functions that take a table and return a figure, in one theme."""

from neuroprofile.plots.audit import acceptance, accuracy_curves, calibration, differences, novelties
from neuroprofile.plots.charts import dots, heat_maps
from neuroprofile.plots.distances import MOST_CLASSES, class_panels, deltas, relative_ridges, shares_inside
from neuroprofile.plots.errors import (
    aurocs,
    confusion,
    estimates,
    failing_angles,
    failure_rates,
    fine_tuning,
    learning_curves,
    noise_landings,
    turns,
)
from neuroprofile.plots.method import method
from neuroprofile.plots.neurons import against_normal, explained_neurons, neuron_bins, sparsity
from neuroprofile.plots.pictures import answers, before_after, cases, contact_sheet, examples, gallery
from neuroprofile.plots.set_map import derived_map
from neuroprofile.plots.variability import delta_dots, margin_dots, verdict_bars

__all__ = [
    "MOST_CLASSES",
    "acceptance",
    "accuracy_curves",
    "against_normal",
    "answers",
    "aurocs",
    "before_after",
    "calibration",
    "cases",
    "class_panels",
    "confusion",
    "contact_sheet",
    "delta_dots",
    "deltas",
    "derived_map",
    "differences",
    "dots",
    "estimates",
    "examples",
    "explained_neurons",
    "failing_angles",
    "failure_rates",
    "fine_tuning",
    "gallery",
    "heat_maps",
    "learning_curves",
    "margin_dots",
    "method",
    "neuron_bins",
    "noise_landings",
    "novelties",
    "relative_ridges",
    "shares_inside",
    "sparsity",
    "turns",
    "verdict_bars",
]
