"""Images in: Fashion-MNIST, scikit-learn's digits and users' files."""

from neuroprofile.data.digits import load_digits
from neuroprofile.data.fashion import FASHION_CLASSES, is_fashion_mnist, load_fashion_mnist
from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.layout import ShapeNeeded
from neuroprofile.data.loading import load_images

__all__ = [
    "FASHION_CLASSES",
    "ImageSet",
    "ShapeNeeded",
    "is_fashion_mnist",
    "load_digits",
    "load_fashion_mnist",
    "load_images",
]
