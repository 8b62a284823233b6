"""The threshold on the risk: as certified, under new class shares, as labels support it, or guessed without labels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from neuroprofile.detectors.held_out import MAX_THRESHOLD, HeldOutRecord, RiskScores
from neuroprofile.detectors.shift import UNIFORM_STD, Shift
from neuroprofile.serving.reviewed import UNLABELLED
from neuroprofile.serving.watch.spot_checks import is_answered, n_labels
from neuroprofile.stats.acceptance import missed_threshold
from neuroprofile.stats.label_shift import class_weights, weighted_threshold
from neuroprofile.stats.recalibration import Recalibration

# These two were chosen by trial.
CREDIBILITY = 0.6  # the posterior probability with which labels must show that a threshold meets the target
MIN_LABELS_TO_OPEN = 30  # with fewer, the threshold would rest on the prior

# For on_alarm="adapt", and also chosen by trial.
ADAPT_WINDOW = 200  # the latest inputs
_SHORT_WINDOWS = (25, 75)  # inputs; these notice a sudden shift before the whole window does
_SUDDEN_SHIFT = 2.5  # standard errors by which a short window's mean rank must exceed the whole window's


@dataclass(frozen=True)
class Thresholds:
    """The thresholds for one audit and one target. None exceeds the certified one, if there is one.

    Attributes:
        held_out: how the risk performed on held-out inputs.
        max_error: the limit on the error rate among accepted predictions.
        max_missed: by output index, the limit on the share of a class that is accepted as another class.
    """

    held_out: HeldOutRecord
    max_error: float
    max_missed: Mapping[int, float] = field(default_factory=dict)

    @cached_property
    def certified(self) -> float:
        return self.held_out.threshold(self.max_error, self.max_missed)

    @cached_property
    def cautious(self) -> float:
        """For a stream that may have shifted. It accepts the safer half of what `certified` accepts."""
        accepted = self.held_out.risks[self.held_out.risks <= self.certified]
        return float(np.median(accepted)) if len(accepted) else 0.0

    def reweighted(self, predictions: np.ndarray) -> float:
        """For a stream whose classes have the shares that these `predictions` suggest.

        The share of a class that is missed does not depend on the shares, so `max_missed` still holds.
        """
        held_out = self.held_out
        weights = class_weights(held_out.labels, held_out.predictions, predictions)
        return min(
            self.certified, weighted_threshold(held_out.risks, held_out.wrong, weights, self.max_error)
        )

    def supported(self, sample: np.ndarray, risks: np.ndarray) -> float | None:
        """What a `labelled_sample` supports for a stream with these `risks`, or None if it has too few labels.

        A skipped spot check counts as wrong, since the inputs that a reviewer cannot label are the hard ones.
        """
        if not is_answered(sample[sample["accepted"]]):
            # The reviewers see only rejected inputs. That is a choice by risk, which the regression allows for.
            sample = sample[~sample["accepted"]]
        if n_labels(sample) < MIN_LABELS_TO_OPEN or not is_answered(sample):
            return None
        wrong = sample["label"] != sample["prediction"]
        recalibration = Recalibration(sample["risk"], wrong)
        threshold = recalibration.threshold(risks, self.max_error, CREDIBILITY)
        return min(threshold, self.limit_on_misses(sample), self.certified or MAX_THRESHOLD)

    def limit_on_misses(self, sample: np.ndarray) -> float:
        """The greatest risk at which a `labelled_sample` shows that `max_missed` is met."""
        threshold = math.inf
        for label, limit in self.max_missed.items():
            may_be_missed = (sample["label"] == UNLABELLED) & (sample["prediction"] != label)
            members = sample[(sample["label"] == label) | may_be_missed]
            missed = members["prediction"] != label
            threshold = min(
                threshold, missed_threshold(members["risk"], missed, limit, 1 / members["probability"])
            )
        return threshold

    def adapted(self, window: RiskScores) -> tuple[float, float]:
        """A guess without labels, from the latest inputs. Returns the limits on the risk and on the unfamiliarity."""
        shift = Shift(self.held_out, window)
        n_inputs = len(window.risks)
        threshold = self.certified
        if n_inputs >= ADAPT_WINDOW / 2 or shift.clarity():
            threshold = min(threshold, shift.threshold(self.max_error))
        # A longer window is one large call, which is judged as a whole.
        for n in _SHORT_WINDOWS if n_inputs <= ADAPT_WINDOW else ():
            rise = shift.ranks[:, -n:].mean(axis=1) - shift.ranks.mean(axis=1)
            if rise.max() > _SUDDEN_SHIFT * UNIFORM_STD / math.sqrt(n):
                latest = Shift(self.held_out, window.some(slice(-n, None)))
                threshold = min(threshold, latest.threshold(self.max_error))
        return threshold, shift.unfamiliarity_limit()
