"""Networks of any framework behind one interface. A framework is imported only when such a model is opened."""

from neuroprofile.models.classifier import Classifier, fine_tuned
from neuroprofile.models.training import Recipe, train_network

__all__ = ["Classifier", "Recipe", "fine_tuned", "train_network"]
