"""Choosing the inputs that a person should label, and keeping their labels in bounded memory."""

from typing import Any

import numpy as np

from neuroprofile.serving.reviewed import UNLABELLED
from neuroprofile.serving.watch.state import Resumable

# The part of the labels that is spread evenly, since a shift can make a low risk wrong. Chosen by trial.
UNIFORM_SHARE = 0.4
MIN_RESPONSE = 0.8  # if fewer of a sample have labels, the reviewer may be picking them; chosen by judgement
# The next four were chosen by judgement too.
MIN_LABELS = 10  # fewer say less about a stream than its scores do
MAX_SAMPLE_SIZE = 500  # the latest labelled spot checks, so that old ones cannot outvote new ones for long
LONG_GAP = 10  # spot checks in a row without a label
N_IN_PROGRESS = 20  # the latest spot checks, which a reviewer may still be working on
MEAN_MEMORY = 100  # inputs in the moving average that keeps the rate as the risks change

# What is kept of an input. `probability` is that of being chosen as a spot check.
ROW = np.dtype(
    [
        ("position", np.int64),
        ("risk", np.float64),
        ("unfamiliarity", np.float64),
        ("prediction", np.int64),
        ("accepted", np.bool_),
        ("probability", np.float64),
        ("label", np.int64),
    ]
)


def uncertainty(risks: np.ndarray) -> np.ndarray:
    """The standard deviation of "this prediction is wrong", if the risk is calibrated."""
    return np.sqrt(risks * (1 - risks))


def sampling_probability(relative_uncertainty: Any, rate: float) -> Any:
    """The probability of being chosen, before it is limited to 1, from an `uncertainty` over the mean of those.

    Sampling in proportion to uncertainty gives the narrowest interval for the accuracy (Neyman allocation; Zrnic and
    Candes, "Active statistical inference", 2024). The sample becomes uniform as `rate` approaches 1.
    """
    return rate * (1 + (1 - UNIFORM_SHARE) * (1 - rate) * (relative_uncertainty - 1))


class Sampler(Resumable):
    """Gives each input of a stream its probability of being a spot check, which is `rate` on average."""

    saved = ("mean_uncertainty",)

    def __init__(self, rate: float, held_out_risks: np.ndarray) -> None:
        self._rate = rate
        self.mean_uncertainty = float(uncertainty(held_out_risks).mean())

    def probability(self, own_uncertainty: float) -> float:
        self.mean_uncertainty += (own_uncertainty - self.mean_uncertainty) / MEAN_MEMORY
        return min(1.0, sampling_probability(own_uncertainty / self.mean_uncertainty, self._rate))


def choose_from_batch(risks: np.ndarray, n_checks: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Exactly `n_checks` of a batch, or all of it, as a mask. Also each input's probability of being chosen.

    This is Pareto sampling (Rosen, 1997). Each input keeps its random number, so the same batch gives the same sample.
    """
    n_checks = min(n_checks, len(risks))
    uncertainties = uncertainty(risks)
    rate = n_checks / len(risks)
    probabilities = sampling_probability(uncertainties / uncertainties.mean(), rate).clip(max=1)
    draws = np.random.default_rng(seed).random(len(risks))
    with np.errstate(divide="ignore"):
        odds_ratios = draws / (1 - draws) * (1 - probabilities) / probabilities
    is_chosen = np.zeros(len(risks), bool)
    is_chosen[np.argsort(odds_ratios, kind="stable")[:n_checks]] = True
    return is_chosen, probabilities


class LatestRows(Resumable):
    """The latest `capacity` rows of the type `ROW`, in the order of their positions."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._buffer = np.zeros(2 * capacity, ROW)  # twice as long, so that rows seldom have to move
        self._end = 0

    def append(self, row: tuple[Any, ...]) -> None:
        if self._end == len(self._buffer):
            self._buffer[: self._capacity] = self._buffer[self._capacity :]
            self._end = self._capacity
        self._buffer[self._end] = row
        self._end += 1

    def since(self, position: int = 0) -> np.ndarray:
        """A view of the rows from this position on."""
        rows = self._buffer[max(0, self._end - self._capacity) : self._end]
        return rows[rows["position"].searchsorted(position) :]

    def find(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `positions` are held, as a mask, and their indices in `since()`."""
        held = self.since()["position"]
        is_held = np.isin(positions, held)
        return is_held, held.searchsorted(positions[is_held])

    def label(self, positions: np.ndarray, labels: np.ndarray) -> bool:
        """Set the labels of those rows that are held. Returns whether any had another label before."""
        is_held, indices = self.find(positions)
        earlier = self.since()["label"][indices]
        self.since()["label"][indices] = labels[is_held]
        return bool(((earlier != UNLABELLED) & (earlier != labels[is_held])).any())

    def state(self) -> Any:
        return {name: self.since()[name].tolist() for name in ROW.names or ()}

    def restore(self, state: Any) -> None:
        self._end = len(state["position"])
        for name, values in state.items():
            self._buffer[name][: self._end] = values


def labelled_sample(checks: np.ndarray, recent: np.ndarray) -> np.ndarray:
    """The rows that estimates rest on, each with the probability that it was asked for. Some may lack their label.

    These are the `answered_checks`. A reviewer may also label every rejected input. The longest unbroken run of those
    is a census, and joins the sample with the probability 1. Other labels were not chosen at random, and would bias an
    estimate. With under `MIN_LABELS` labelled spot checks, the sample is empty.

    Args:
        checks: the spot checks, as `ROW`s.
        recent: the latest inputs, whether spot checks or not.
    """
    n_among_recent = np.isin(checks["position"], recent["position"]).sum()
    checks = answered_checks(checks, most=max(MAX_SAMPLE_SIZE, n_among_recent))
    if n_labels(checks) < MIN_LABELS:
        return checks[:0]
    in_period = (recent["position"] >= checks["position"][0]) & (recent["position"] <= checks["position"][-1])
    rejected = recent[in_period & ~recent["accepted"]]
    census = rejected[_longest_run(rejected["label"] != UNLABELLED)]
    if len(census) <= n_labels(rejected) / 2:  # a run that came about by chance, among scattered labels
        return checks
    census["probability"] = 1
    return np.concatenate([checks[~np.isin(checks["position"], census["position"])], census])


def answered_checks(checks: np.ndarray, most: int) -> np.ndarray:
    """The spot checks that the reviewers have been through, with at `most` so many labels. A gap was skipped.

    Left out are those that nobody has reached yet, and long gaps in which nobody was labelling. That is fair only if
    the rest is nearly all labelled. Otherwise the gaps may be the reviewers' own choice, and they stay in.
    """
    labelled = np.flatnonzero(checks["label"] != UNLABELLED)[-most:]
    if not len(labelled):
        return checks[:0]
    stretches = np.split(labelled, np.flatnonzero(np.diff(labelled) > LONG_GAP) + 1)
    parts = [checks[stretch[0] : stretch[-1] + 1] for stretch in stretches if len(stretch) >= MIN_LABELS]
    kept = np.concatenate([checks[:0], *parts])
    # Labels arrive out of order, so a gap among the last few may still be filled. The sample ends before it.
    is_pending = (kept["label"] == UNLABELLED) & (np.arange(len(kept)) >= len(kept) - N_IN_PROGRESS)
    kept = kept[is_pending.cumsum() == 0]
    if n_labels(kept) >= max(MIN_LABELS, len(labelled) / 2) and is_answered(kept):
        return kept
    return checks[labelled[0] : labelled[-1] + 1]


def n_labels(sample: np.ndarray) -> int:
    return int(np.count_nonzero(sample["label"] != UNLABELLED))


def is_answered(sample: np.ndarray) -> bool:
    """Whether so much of a sample is labelled that its labelled rows may stand for all of it."""
    weights = 1 / sample["probability"]
    return bool(weights @ (sample["label"] != UNLABELLED) > MIN_RESPONSE * weights.sum())


def _longest_run(flags: np.ndarray) -> slice:
    """The longest run of true flags."""
    breaks = np.flatnonzero(np.concatenate([[True], ~flags, [True]]))
    longest = np.diff(breaks).argmax()
    return slice(breaks[longest], breaks[longest + 1] - 1)
