"""The established scores that the monitor is measured against. Each is a `Detector`."""

from neuroprofile.detectors.baselines.confidence import Confidence, Energy
from neuroprofile.detectors.baselines.mahalanobis import Mahalanobis
from neuroprofile.detectors.baselines.neighbours import Neighbours
from neuroprofile.detectors.baselines.surprise import DistanceSurprise, LikelihoodSurprise

__all__ = ["Confidence", "DistanceSurprise", "Energy", "LikelihoodSurprise", "Mahalanobis", "Neighbours"]
