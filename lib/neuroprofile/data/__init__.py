"""Images in: Fashion-MNIST, scikit-learn's digits and users' files."""

from neuroprofile.data.digits import load_digits
from neuroprofile.data.fashion import FASHION_CLASSES, is_fashion_mnist, load_fashion_mnist
from neuroprofile.data.image_set import ImageSet

__all__ = ["FASHION_CLASSES", "ImageSet", "is_fashion_mnist", "load_digits", "load_fashion_mnist"]
