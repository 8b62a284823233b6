"""Sequential tests for a change in a stream, which bet against "nothing has changed".

A bet multiplies its capital by a *gain* at each input. While nothing has changed, a gain has a mean of at most 1,
provided that the reference is within `STANDARD_ERRORS` of the truth. All bets here have the form

    gain = 1 - stake + stake * payoff,

where the payoff is never negative and has the mean 1. That is the likelihood ratio of "a share `stake` of the inputs is
now of the kind that pays". These are the e-detectors of Shin, Ramdas and Rinaldo (2023).
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from neuroprofile.detectors.held_out import HeldOutRecord
from neuroprofile.serving.watch.state import Resumable
from neuroprofile.stats.estimates import wilson_interval

FALSE_ALARM_CHANCE = 0.05  # for all tests together, in a stream of this length:
STREAM_LENGTH = 10_000
N_TESTS = 4  # risk, unfamiliarity, class shares and labelled errors
# An alarm ends once the evidence has fallen this many times below the level at which it began.
RECOVERY_FACTOR = 1000
# A change is suspected from this many times below that level, about halfway through the delay of a slight shift.
SUSPICION_FACTOR = 100

# The bets were chosen by trial. Errors gather at the top ranks, so a payoff is a power of the rank.
RANK_POWER = 6
CHANGE_POWER = 2  # for `FurtherChange`, since any move of the whole distribution counts there
N_RANK_BINS = 200  # payoffs are looked up in a table with so many rows
# Each payoff gets two stakes. The small one makes the gain's standard deviation this, and suits a slight shift.
SLIGHT_SHIFT = 0.25
SLIGHTER_SHIFT = 0.15  # while an alarm is on, so that a shift which can raise it does not let it end
LARGE_STAKE = 0.8
MIN_STAKE = 0.03  # so that a bet on a very rare class loses quickly enough for its alarm to end
# The held-out inputs are only a sample, so a payoff is divided by its mean plus so many standard errors.
STANDARD_ERRORS = 1.5
FEARED_ERRORS = (4, 16)  # the error rates, as multiples of the target, that the bets on labels suit
MAX_REFERENCE_SIZE = 2000  # inputs of the stream, among which `FurtherChange` ranks a new one


class ShiryaevRoberts(Resumable):
    """The Shiryaev-Roberts procedure, averaged over several bets: capital = (capital + 1) * gain.

    While nothing changes, the mean capital after n inputs is at most n. So by Doob's inequality, the chance that it
    reaches a level within n inputs is at most n / level.

    Args:
        n_bets: the length of each vector of gains.
        n_inputs: how many inputs the test sees in a stream of `STREAM_LENGTH`.

    Attributes:
        is_raised: whether the test finds a change.
        is_suspected: whether it has enough evidence for caution. That is so under an alarm too.
        onset: the last position at which there was little evidence, which estimates when the change began.
    """

    saved: ClassVar[tuple[str, ...]] = ("capital", "is_raised", "is_suspected", "onset")

    def __init__(self, n_bets: int, n_inputs: float = STREAM_LENGTH, onset: int = 0) -> None:
        # For the sum over the bets.
        self._level = n_bets * n_inputs * N_TESTS / FALSE_ALARM_CHANCE
        self.capital: Any = [0.0] * n_bets  # for so few, a list is quicker than an array
        self.is_raised = False
        self.is_suspected = False
        self.onset = onset

    def update(self, gains: Sequence[float], position: int) -> None:
        """Take in each bet's gain on the input at this position."""
        capital = self.capital
        for bet, gain in enumerate(gains):
            capital[bet] = (capital[bet] + 1) * gain
        self._judge(sum(capital), position)

    def discount(self) -> None:
        """Keep only a suspicion's worth of evidence, because the stream has changed since it was gathered."""
        self._limit(self._level / SUSPICION_FACTOR)

    def _limit(self, ceiling: float) -> None:
        self.capital = [min(capital, ceiling) for capital in self.capital]

    def _judge(self, total: float, position: int) -> None:
        """Update the attributes from the total capital after the input at this position."""
        if total < self._level / RECOVERY_FACTOR:
            self.is_raised = self.is_suspected = False
            self.onset = position
            return
        if total >= self._level:
            self.is_raised = True
            self._limit(self._level)  # or a long alarm would take as long again to end
        self.is_suspected = self.is_raised or total >= self._level / SUSPICION_FACTOR


def _stakes(deviations: np.ndarray, shift: float = SLIGHT_SHIFT) -> np.ndarray:
    """(2, payoffs): the small and the large stake for payoffs with these standard deviations."""
    small = np.clip(shift / deviations, MIN_STAKE, LARGE_STAKE)
    return np.array([small, np.full(len(small), LARGE_STAKE)])


def rank_gains(reference_size: float, shift: float = SLIGHT_SHIFT, power: int = RANK_POWER) -> np.ndarray:
    """(N_RANK_BINS, bets): the gains of the bets on a high rank among so many inputs, for each bin of the rank."""
    ranks = (np.arange(N_RANK_BINS) + 0.5) / N_RANK_BINS
    payoffs = ranks**power
    payoffs /= payoffs.mean()
    deviation = payoffs.std()
    payoffs /= 1 + STANDARD_ERRORS * deviation / np.sqrt(reference_size)
    return 1 + np.outer(payoffs - 1, _stakes(np.array([deviation]), shift))


class HigherScores(ShiryaevRoberts):
    """Tests whether a score ranks higher than on the held-out inputs."""

    def __init__(self, held_out: HeldOutRecord) -> None:
        self._gains = rank_gains(held_out.size).tolist()
        self._gains_when_raised = rank_gains(held_out.size, SLIGHTER_SHIFT).tolist()
        super().__init__(len(self._gains[0]))

    def take(self, rank: float, position: int) -> None:
        gains = self._gains_when_raised if self.is_raised else self._gains
        self.update(gains[int(rank * N_RANK_BINS)], position)


class ClassShares(ShiryaevRoberts):
    """Tests whether any class is predicted more often than in a reference. A class's bets pay when it is predicted."""

    saved = (*ShiryaevRoberts.saved, "if_other", "bonus")

    def __init__(self, n_classes: int) -> None:
        super().__init__(2 * n_classes)
        self._n_classes = n_classes
        self._ones = np.ones(2 * n_classes)
        self.capital = np.zeros(2 * n_classes)
        self.if_other = np.ones(2 * n_classes)  # each bet's gain when another class is predicted
        self.bonus = np.ones(2 * n_classes)  # how many times more it gains when its own is

    def start(self, reference: np.ndarray, size: float, position: int) -> None:
        """Begin anew, against the predictions `reference`, whose effective number is `size`."""
        shares = np.bincount(reference, minlength=self._n_classes) / len(reference)
        # The upper end of Wilson's interval, which is above 0 even for a class that was never predicted.
        highest = np.array([wilson_interval(share, size, STANDARD_ERRORS)[1] for share in shares])
        stakes = _stakes(np.sqrt(1 / highest.clip(max=1 - 1e-9) - 1))
        self.if_other = (1 - stakes).ravel()
        self.bonus = (1 - stakes + stakes / highest).ravel() / self.if_other
        self.capital[:] = 0
        self._judge(0.0, position)

    def take(self, prediction: int, position: int) -> None:
        capital = self.capital
        capital += self._ones
        capital *= self.if_other
        for bet in (prediction, self._n_classes + prediction):
            capital[bet] *= self.bonus[bet]
        self._judge(float(capital.dot(self._ones)), position)

    def _limit(self, ceiling: float) -> None:
        np.minimum(self.capital, ceiling, out=self.capital)


class FurtherChange(ShiryaevRoberts):
    """Tests whether a score has moved up or down since the stream's last change.

    It ranks each score among the earlier ones since then. Such conformal ranks are independent and uniform while
    nothing changes (Vovk, "Testing randomness online", 2021). Ties get their mid-rank, which pays less. The
    reference stops growing once it is full, so that a slow drift is noticed too. From then on it is a sample like the
    held-out inputs, and the bets allow for that.
    """

    saved = (*ShiryaevRoberts.saved, "reference")
    _upwards = rank_gains(MAX_REFERENCE_SIZE, power=CHANGE_POWER)
    _gains = np.hstack([_upwards, _upwards[::-1]]).tolist()

    def __init__(self, position: int = 0) -> None:
        self.reference: list[float] = []  # sorted
        super().__init__(len(self._gains[0]), onset=position)

    def take(self, score: float, position: int) -> None:
        """Bet on the rank of the score at this position, and add the score to the reference."""
        reference = self.reference
        n_lower = bisect_left(reference, score)
        is_tied = n_lower < len(reference) and reference[n_lower] == score
        n_not_higher = bisect_right(reference, score) if is_tied else n_lower
        rank = (n_lower + n_not_higher + 1) / (2 * len(reference) + 2)
        if len(reference) < MAX_REFERENCE_SIZE:
            reference.insert(n_lower, score)
        self.update(self._gains[int(rank * N_RANK_BINS)], position)


def onset_of_errors(
    wrong: np.ndarray, weights: np.ndarray, max_error: float, spot_check_rate: float
) -> int | None:
    """Test spot checks, in the stream's order, for an error rate over `max_error`.

    Args:
        wrong: (checks,), whether each is known to be wrong.
        weights: (checks,), at most 1, and inversely proportional to the probability of being checked.
        max_error: the target.
        spot_check_rate: the share of the stream that is checked.

    Returns:
        The index at which the last such period began, or None if there was none.
    """
    if not wrong.any():
        return None
    # Kelly's stake for a true error rate r is about r - max_error.
    stakes = np.minimum(max_error * (np.array(FEARED_ERRORS) - 1), LARGE_STAKE)
    gains = 1 + np.outer(weights * (wrong / max_error - 1), stakes)
    test = ShiryaevRoberts(len(stakes), n_inputs=STREAM_LENGTH * spot_check_rate)
    onset = None
    for index, row in enumerate(gains.tolist()):
        test.update(row, index)
        if test.is_raised:
            onset = test.onset
    return onset
