"""Scores of how suspect an input is: the paper's histograms, the monitor and the baselines."""

from neuroprofile.detectors.base import UNSEEN, Detector
from neuroprofile.detectors.distances import Distance, distance_of, distance_table
from neuroprofile.detectors.histograms import options_of

__all__ = ["UNSEEN", "Detector", "Distance", "distance_of", "distance_table", "options_of"]
