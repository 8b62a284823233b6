"""Images in: arrays, tables and pictures, whole or batch by batch."""

from neuroprofile.data.arrays import ShapeNeeded

__all__ = ["ShapeNeeded"]
