"""The paper's model: a histogram for each class and neuron, and the distance that they give an input."""

import json
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from neuroprofile import arrays
from neuroprofile.arrays import Array, Rows, as_array, batches, compiled, for_kernels, require_finite
from neuroprofile.checks import BadInput, one_label_per_row, require_choice, require_number
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.display import Summarised
from neuroprofile.files import PathLike, opened_archive, save_archive
from neuroprofile.trace import Trace

FORMAT, FORMAT_VERSION = "neuroprofile profiles", 1
MAX_BINS = 2**26
_OPTIONS = ("c", "floor", "normalization", "spread", "binning", "constant_neurons")


class Bins(NamedTuple):
    """Arrays of shape (classes, neurons). A `width` of 0 marks a constant neuron; `first` is its value.

    All histograms lie end to end in one flat table. A neuron owns `size + 1` slots from its `offset`: one for
    each bin from `first`, then one for everything outside them.
    """

    width: np.ndarray
    first: np.ndarray
    size: np.ndarray
    offset: np.ndarray
    truncate: bool


class ProfileModel(Summarised):
    """Per-class histograms of activations (the paper's Eq. 1 to 6).

    Args:
        c: bin width, in standard deviations of the neuron within the class.
        floor: the probability of a bin that no training profile fell in.
        normalization: divide counts by the size of the "class", or as "printed" in Eq. 5.
        spread: the ordinary "std"; Eq. 2 as "printed", smaller by the root of the class size; or a
            "robust" std, of activations clipped to their 1st and 99th percentiles.
        binning: round activation / width down ("floor"), or towards zero ("truncate").
        constant_neurons: one that never varied in a class gives any other value the floor ("exact"), or
            is left out ("ignore").
    """

    def __init__(
        self,
        *,
        c: float = 1.0,
        floor: float = 1e-45,
        normalization: str = "class",
        spread: str = "std",
        binning: str = "floor",
        constant_neurons: str = "exact",
    ) -> None:
        require_number("c", c, above=0)
        require_number("floor", floor, above=0, at_most=1)
        require_choice("normalization", normalization, ("class", "printed"))
        require_choice("spread", spread, ("std", "printed", "robust"))
        require_choice("binning", binning, ("floor", "truncate"))
        require_choice("constant_neurons", constant_neurons, ("exact", "ignore"))
        self.c, self.floor, self.normalization = float(c), float(floor), normalization
        self.spread, self.binning, self.constant_neurons = spread, binning, constant_neurons

    def fit(self, activations: Any, labels: Any) -> Self:
        """Fit every row of `activations` (inputs, neurons). Labels may be of any one kind."""
        activations = _as_profiles(activations)
        if 0 in activations.shape:
            raise ValueError(f"There is nothing to fit: the activations have shape {activations.shape}.")
        labels = one_label_per_row(labels, len(activations))
        if (missing := pd.isna(labels)).any():
            raise ValueError(f"Row {missing.argmax()} has no label. Leave unlabelled rows out.")
        labels = np.array(labels.tolist()) if labels.dtype == object else labels
        names, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        low, high, std = class_moments(activations, classes, len(names))
        bins = self._lay_out(self.c * self._spreads(activations, classes, std), low, high)
        counts = np.zeros(int((bins.size + 1).sum()), np.int64)
        for part in batches(activations.shape):
            count_into(counts, for_kernels(activations[part]), classes[part], bins)
        return self._adopt(names, sizes, bins, counts)

    def distance(self, activations: Any, classes: Any, *, leave_one_out: bool = False) -> np.ndarray:
        """Eq. 6e in nats, (inputs,), under the class given for each row.

        `leave_one_out` is for rows that were fitted: it takes each out of its own bins' counts, and keeps
        the bin edges.
        """
        self._require_fitted()
        costs = self._costs(left_out=1) if leave_one_out else self._in_sample_costs
        return self._sum(costs, activations, classes)

    def contributions(self, activations: Any, classes: Any) -> np.ndarray:
        """Each neuron's share of the distance, (inputs, neurons)."""
        activations, index = self._checked(activations, classes)
        shares = np.empty(activations.shape)
        for part in batches(activations.shape):
            batch = for_kernels(activations[part])
            require_finite(batch, "Activations", part.start)
            shares[part] = self._in_sample_costs[_slots(batch, index[part], self.bins_)]
        return shares

    def empty_bins(self, activations: Any, classes: Any, *, leave_one_out: bool = False) -> np.ndarray:
        """How many of each row's neurons pay the floor, (inputs,)."""
        self._require_fitted()
        empty = (self.counts_ <= int(leave_one_out)) & self._counted
        return self._sum(empty.astype(np.float64), activations, classes).astype(np.int64)

    def histogram(self, label: Any, neuron: int) -> pd.DataFrame:
        """One neuron's bins in one class: left, right, count, probability and cost in nats."""
        self._require_fitted()
        at = (self._class_index(np.array([label]))[0], neuron)
        width, first, size, offset = (array[at] for array in self.bins_[:4])
        numbers = first + np.arange(size)
        left, right = (numbers * width, (numbers + 1) * width) if width else (numbers, numbers)
        if self.bins_.truncate and width:
            left, right = left - width * (numbers <= 0), right - width * (numbers < 0)
        slots = slice(offset, offset + size)
        table = pd.DataFrame({"left": left, "right": right, "count": self.counts_[slots]})
        cost = self._in_sample_costs[slots]
        return table.assign(probability=np.exp(-cost), cost=cost)

    def save(self, path: PathLike) -> None:
        self._require_fitted()
        stored = {"classes": self.classes_, "class_sizes": self.class_sizes_, "counts": self.counts_}
        stored |= {"width": self.bins_.width, "first": self.bins_.first, "size": self.bins_.size}
        save_archive(path, FORMAT, FORMAT_VERSION, {"options": json.dumps(options_of(self)), **stored})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with opened_archive(path, FORMAT, FORMAT_VERSION) as stored:
            model = cls(**json.loads(str(stored["options"])))
            width, first, size, counts = (stored[name] for name in ("width", "first", "size", "counts"))
            # The compiled loops do not check their indices.
            fits = width.shape == first.shape == size.shape and len(size) == len(stored["classes"])
            if not fits or size.min() < 1 or (size + 1).sum() != len(counts):
                raise ValueError(f"{path} is damaged: its bins and its counts do not match.")
            bins = model._bins(width, first, size)
            return model._adopt(stored["classes"], stored["class_sizes"], bins, counts)

    def _spreads(self, activations: Array, classes: np.ndarray, std: np.ndarray) -> np.ndarray:
        if self.spread == "std":
            return std
        if self.spread == "printed":
            return std / np.sqrt(np.bincount(classes))[:, None]
        robust = np.empty_like(std)
        for k in range(len(std)):
            members = np.asarray(activations[np.flatnonzero(classes == k)], dtype=np.float64)
            robust[k] = members.clip(*np.percentile(members, (1, 99), axis=0)).std(axis=0)
        # A neuron that fires for under 1% of its class has nothing left after clipping.
        return np.where(robust > std / 100, robust, std) * (std > 0)

    def _lay_out(self, width: np.ndarray, low: np.ndarray, high: np.ndarray) -> Bins:
        rounded = np.trunc if self.binning == "truncate" else np.floor
        varies = low < high
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            first = np.where(varies, rounded(low / width), low)
            size = np.where(varies, rounded(high / width) - first + 1, 1)
        if not size.sum() <= MAX_BINS:
            raise BadInput(f"With c = {self.c:g} the histograms need over {MAX_BINS:,} bins. Raise c.")
        return self._bins(width, first, size)

    def _bins(self, width: np.ndarray, first: np.ndarray, size: np.ndarray) -> Bins:
        slots = size.astype(np.int32) + 1
        offset = (slots.cumsum().reshape(slots.shape) - slots).astype(np.int32)
        return Bins(width, first, slots - 1, offset, self.binning == "truncate")

    def _adopt(self, classes: np.ndarray, sizes: np.ndarray, bins: Bins, counts: np.ndarray) -> Self:
        self.classes_, self.class_sizes_, self.bins_, self.counts_ = classes, sizes, bins, counts
        self.widths_, self._places = bins.width, {label: k for k, label in enumerate(classes.tolist())}
        # Which slots belong to neurons that take part.
        self._counted = np.repeat(bins.width > 0, bins.size.ravel() + 1) | (self.constant_neurons == "exact")
        self._in_sample_costs = self._costs(left_out=0)
        return self

    def _costs(self, left_out: int) -> np.ndarray:
        """-ln(probability) of every slot."""
        if self.normalization == "printed":
            totals = (self.class_sizes_.sum() - left_out) * len(self.classes_)
        else:
            totals = np.repeat(self.class_sizes_ - left_out, (self.bins_.size + 1).sum(axis=1))
        counts = self.counts_ - left_out
        probability = np.divide(counts, totals, out=np.full(len(counts), self.floor), where=counts > 0)
        return np.where(self._counted, 0.0 - np.log(probability), 0.0)

    def _sum(self, table: np.ndarray, activations: Any, classes: Any) -> np.ndarray:
        activations, index = self._checked(activations, classes)
        totals = np.empty(len(activations))

        def score(part: slice) -> None:
            add = sum_slots if len(activations) > arrays.FEW_ROWS else _sum_few_slots
            totals[part] = add(table, for_kernels(activations[part]), index[part], self.bins_)

        arrays.for_each_batch(activations.shape, score)
        if (broken := np.isnan(totals)).any():
            row = int(broken.argmax())
            require_finite(activations[row : row + 1], "Activations", row)
        return totals

    def _checked(self, activations: Any, classes: Any) -> tuple[Array, np.ndarray]:
        self._require_fitted()
        activations = _as_profiles(activations)
        if activations.shape[1] != self.widths_.shape[1]:
            found = f"{activations.shape[1]} neurons, but the profiles were fitted on {self.widths_.shape[1]}"
            raise ValueError(f"These activations have {found}. Use the same model and layer.")
        return activations, self._class_index(one_label_per_row(classes, len(activations)))

    def _class_index(self, classes: np.ndarray) -> np.ndarray:
        index = np.array([self._places.get(label, -1) for label in classes.tolist()], np.int64)
        if (index < 0).any():
            found = f"There is no profile for class {classes[index < 0][:1].tolist()[0]!r}"
            raise ValueError(f"{found}: no fitted row had that label. Fit with some, or leave its rows out.")
        return index

    def _require_fitted(self) -> None:
        if not hasattr(self, "counts_"):
            raise ValueError("This ProfileModel is not fitted. Call fit(activations, labels) first.")

    def _summary(self) -> dict[str, str]:
        facts = {"c": f"{self.c:g}", "floor": f"{self.floor:g}", "normalization": self.normalization}
        if not hasattr(self, "counts_"):
            return facts | {"fitted": "no"}
        return facts | {
            "fitted rows": f"{self.class_sizes_.sum():,}",
            "classes": f"{len(self.classes_):,}",
            "neurons": f"{self.widths_.shape[1]:,}",
            "constant within a class": f"{(self.widths_ == 0).mean():.0%}",
            "median bins": f"{np.median(self.bins_.size):g}",
        }


def _as_profiles(activations: Any) -> Array:
    array = as_array(activations, "Activations")
    if array.ndim != 2:
        raise ValueError(f"Activations must have the shape (inputs, neurons), not {array.shape}.")
    return array


def options_of(holder: Any) -> dict[str, Any]:
    """The arguments of a `ProfileModel`, read off one, or off a run's settings."""
    return {name: getattr(holder, name) for name in _OPTIONS}


class Density(Protocol):
    """A model of each class's activations: the histograms, or one to put in their place."""

    classes_: np.ndarray

    def distance(self, activations: Any, classes: Any) -> np.ndarray: ...


class Distance:
    """A fitted density as a `Detector`."""

    def __init__(self, density: Density) -> None:
        self.density = density

    def score(self, trace: Trace) -> np.ndarray:
        return np.nan_to_num(distance_of(self.density, trace), nan=UNSEEN)


def distance_of(density: Density, trace: Trace) -> np.ndarray:
    """Each input's distance under its predicted class, or NaN if that class has no profile."""
    distances = np.full(len(trace), np.nan)
    rows, *scored = _scorable(density, trace)
    distances[rows] = density.distance(*scored)
    return distances


def distance_table(
    model: ProfileModel, trace: Trace, name: str, origin: Split | None = None, *, leave_one_out: bool = False
) -> pd.DataFrame:
    """A row for each input of the set `name`. `origin` has the images that the inputs are, or were made from."""
    sources = np.arange(len(trace)) if origin is None else np.asarray(origin.rows)
    labels = pd.array([None] * len(trace) if origin is None else np.asarray(origin.labels), "Int64")
    table = pd.DataFrame({"set": name, "source": sources, "label": labels, "prediction": trace.predictions})
    rows, *scored = _scorable(model, trace)
    table["distance"] = pd.Series(model.distance(*scored, leave_one_out=leave_one_out), rows)
    table["empty_bins"] = pd.Series(model.empty_bins(*scored, leave_one_out=leave_one_out), rows, "Int64")
    return table


def _scorable(density: Density, trace: Trace) -> tuple[np.ndarray, Rows, np.ndarray]:
    """The rows whose predicted class has a profile, their activations and those classes."""
    predictions = trace.predictions
    rows = np.flatnonzero(np.isin(predictions, density.classes_))
    return rows, Rows(trace.activations, rows), predictions[rows]


@compiled(error_model="numpy")
def _locate(row: np.ndarray, k: int, bins: Bins, slots: np.ndarray) -> bool:
    """Fill `slots` for one profile, and say whether it is finite. No branches, so that it vectorises."""
    width, first, size, offset = bins.width[k], bins.first[k], bins.size[k], bins.offset[k]
    broken = 0
    for j in range(len(row)):
        value = np.float64(row[j])
        broken += value - value != 0  # true of NaN and infinity
        ratio = value / width[j]
        number = np.trunc(ratio) if bins.truncate else np.floor(ratio)
        same = 0.0 if value == first[j] else -1.0
        place = number - first[j] if width[j] > 0 else same
        outside = np.float64(size[j])
        slots[j] = offset[j] + np.int32(place if (place >= 0) & (place < outside) else outside)
    return broken == 0


@compiled()
def count_into(counts: np.ndarray, batch: np.ndarray, classes: np.ndarray, bins: Bins) -> None:
    slots = np.empty(batch.shape[1], np.uint32)
    for i in range(len(batch)):
        _locate(batch[i], classes[i], bins, slots)
        for slot in slots:
            counts[slot] += 1


@compiled()
def sum_slots(table: np.ndarray, batch: np.ndarray, classes: np.ndarray, bins: Bins) -> np.ndarray:
    """Each row's sum of `table` over its slots; NaN for a row that is not finite."""
    totals = np.empty(len(batch))
    n = batch.shape[1]
    slots = np.empty(n, np.uint32)
    for i in range(len(batch)):
        finite = _locate(batch[i], classes[i], bins, slots)
        a = b = c = d = 0.0  # four chains, since one would wait for each addition
        for j in range(0, n - 3, 4):
            a += table[slots[j]]
            b += table[slots[j + 1]]
            c += table[slots[j + 2]]
            d += table[slots[j + 3]]
        for j in range(n - n % 4, n):
            a += table[slots[j]]
        totals[i] = (a + b) + (c + d) if finite else np.nan
    return totals


def _slots(batch: np.ndarray, classes: np.ndarray, bins: Bins) -> np.ndarray:
    """`_locate` in NumPy, (rows, neurons)."""
    width, first, size, offset = (each[classes] for each in bins[:4])
    with np.errstate(all="ignore"):
        numbers = (np.trunc if bins.truncate else np.floor)(batch / width)
    places = np.where(width > 0, numbers - first, (batch == first) - 1.0)
    return offset + np.where((places >= 0) & (places < size), places, size).astype(np.int32)


def _sum_few_slots(table: np.ndarray, batch: np.ndarray, classes: np.ndarray, bins: Bins) -> np.ndarray:
    """`sum_slots` in NumPy, adding in the same order."""
    costs, end = table[_slots(batch, classes, bins)], batch.shape[1] // 4 * 4
    chains = [np.hstack([0 * costs[:, :1], costs[:, k:end:4], costs[:, end:] * (k == 0)]) for k in range(4)]
    a, b, c, d = (chain.cumsum(axis=1)[:, -1] for chain in chains)
    return np.where(np.isfinite(batch).all(axis=1), (a + b) + (c + d), np.nan)


def class_moments(activations: Array, classes: np.ndarray, n_classes: int) -> tuple[np.ndarray, ...]:
    """The minimum, maximum and standard deviation of each neuron within each class, all (classes, neurons)."""
    shape = (n_classes, activations.shape[1])
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)
    total, squares = np.zeros(shape), np.zeros(shape)
    for part in batches(activations.shape):
        batch = for_kernels(activations[part])
        require_finite(batch, "Activations", part.start)
        _extend(batch, classes[part], low, high, total)
    sizes = np.bincount(classes, minlength=n_classes)[:, None]
    mean = total / sizes
    # A power of two near the range: dividing by it is exact, and keeps the squares from overflowing.
    unit = np.ldexp(1.0, np.frexp(high - low)[1])
    for part in batches(activations.shape):
        _add_squares(for_kernels(activations[part]), classes[part], mean, unit, squares)
    return low, high, np.where(low == high, 0.0, np.sqrt(squares / sizes) * unit)


@compiled()
def _extend(batch: Any, classes: Any, low: Any, high: Any, total: Any) -> None:
    for i, k in enumerate(classes):
        for j in range(batch.shape[1]):
            low[k, j] = min(low[k, j], batch[i, j])
            high[k, j] = max(high[k, j], batch[i, j])
            total[k, j] += batch[i, j]


@compiled(error_model="numpy")
def _add_squares(batch: Any, classes: Any, mean: Any, unit: Any, squares: Any) -> None:
    for i, k in enumerate(classes):
        for j in range(batch.shape[1]):
            squares[k, j] += ((batch[i, j] - mean[k, j]) / unit[k, j]) ** 2
