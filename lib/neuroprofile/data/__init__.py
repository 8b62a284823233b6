"""What all kinds of input share: labelled sets, labels and class names, and reading tables from files."""

from neuroprofile.data.errors import ShapeNeeded

__all__ = ["ShapeNeeded"]
