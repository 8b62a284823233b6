"""The established scores that the monitor is measured against. Higher is more suspect.

`tune_baselines` builds them all. For one with chosen options:

    Neighbours(NeighbourIndex(train, labels), k=10, scope="all").score(trace)
    Mahalanobis(ClassGaussians(train, labels), shrinkage=0.01).score(trace)
"""

from neuroprofile.profiles.baselines.index import NeighbourIndex
from neuroprofile.profiles.baselines.mahalanobis import ClassGaussians, Mahalanobis
from neuroprofile.profiles.baselines.neighbours import Neighbours
from neuroprofile.profiles.baselines.tuning import Baselines, tune_baselines

__all__ = ["Baselines", "ClassGaussians", "Mahalanobis", "NeighbourIndex", "Neighbours", "tune_baselines"]
