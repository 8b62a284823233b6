"""Errors that a caller may want to catch by name."""


class ShapeNeeded(ValueError):
    """The input can be read in more than one way, and giving `shape` would settle it."""
