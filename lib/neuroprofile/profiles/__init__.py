"""Histograms, the monitor and baseline scores: arrays in, arrays out."""
