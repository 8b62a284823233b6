"""Widgets over a network, its detectors and its test images."""
