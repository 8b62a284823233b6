"""Images in: arrays, tables and pictures, whole or batch by batch."""

from neuroprofile.data.arrays import ShapeNeeded
from neuroprofile.data.builtin import load_digits, load_fashion_mnist

__all__ = ["ShapeNeeded", "load_digits", "load_fashion_mnist"]
