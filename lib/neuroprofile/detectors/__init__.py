"""Scores of how suspect an input is: the paper's histograms, the monitor and the error model."""
