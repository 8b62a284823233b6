"""The paper's model: a histogram for each class and neuron, and the distance that they give an input.

A *profile* is the vector of the penultimate layer's activations for one input. Its *distance* from a class is
its negative log-likelihood under that class's histograms, with the neurons taken as independent. The numbers of
the equations are the paper's, and docs/method.md restates them.
"""

import json
from collections.abc import Hashable
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neuroprofile import arrays
from neuroprofile.arrays import Array, Rows, as_array, batches, for_kernels, require_finite
from neuroprofile.checks import BadInput, one_label_per_row, require_choice, require_number
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.detectors.histogram_bins import (
    Bins,
    class_moments,
    count_into,
    find_slots,
    sum_slots,
    sum_slots_in_numpy,
)
from neuroprofile.display import Summarised
from neuroprofile.storage.archives import opened_archive, save_archive
from neuroprofile.storage.files import PathLike
from neuroprofile.trace import Trace

FORMAT = "neuroprofile profiles"
FORMAT_VERSION = 1
MAX_BINS = 2**26  # over all classes and neurons; their counts and costs then take 1 GiB
ROBUST_PERCENTILES = (1, 99)  # to which spread="robust" clips a neuron's activations
_OPTIONS = ("c", "floor", "normalization", "spread", "binning", "constant_neurons")


class ProfileModel(Summarised):
    """Histograms of each neuron's activations within each class (the paper's Eq. 1 to 6).

    The distance of an input from a class is the sum over neurons of -ln(p), where p is the share of the class's
    training inputs whose activation fell in the same bin.

    Args:
        c: the bin width, in standard deviations of the neuron within the class.
        floor: the probability of a bin that no training input fell in.
        normalization: "class" divides the counts by the size of the class. "printed" follows Eq. 5 to the
            letter, and divides by the number of all inputs times the number of classes.
        spread: "std" is the ordinary standard deviation. "printed" follows Eq. 2 to the letter, and is smaller
            by the square root of the class size. "robust" first clips the activations to their 1st and 99th
            percentiles.
        binning: whether activation / width is rounded down ("floor") or towards zero ("truncate").
        constant_neurons: a neuron that never varied within a class gives any other value the floor ("exact"),
            or is left out ("ignore").

    Example:
        >>> from neuroprofile import ProfileModel
        >>> model = ProfileModel(floor=0.001).fit([[0.0], [0.0], [4.0], [4.0]], ["cat"] * 4)
        >>> model.distance([[1.0], [3.0]], ["cat", "cat"]).round(3).tolist()  # -ln(1/2) and -ln(floor)
        [0.693, 6.908]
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
        self.c = float(c)
        self.floor = float(floor)
        self.normalization = normalization
        self.spread = spread
        self.binning = binning
        self.constant_neurons = constant_neurons

    def fit(self, activations: ArrayLike, labels: ArrayLike) -> Self:
        """Count every row into the histograms of its class.

        Args:
            activations: (inputs, neurons). A memory-mapped array is read a batch at a time.
            labels: (inputs,), all of one kind, such as integers or strings.

        Returns:
            This model.
        """
        profiles = _as_profiles(activations)
        if 0 in profiles.shape:
            raise ValueError(f"There is nothing to fit: the activations have shape {profiles.shape}.")
        labels = one_label_per_row(labels, len(profiles))
        missing = pd.isna(labels)
        if missing.any():
            raise ValueError(f"Row {missing.argmax()} has no label. Leave unlabelled rows out.")
        if labels.dtype == object:
            labels = np.array(labels.tolist())  # an array of objects could not be saved without pickle
        names, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)

        bins = self._fit_bins(profiles, classes, sizes)
        counts = np.zeros((bins.size + 1).sum(), np.int64)
        for part in batches(profiles.shape):
            count_into(counts, for_kernels(profiles[part]), classes[part], bins)
        return self._set_histograms(names, sizes, bins, counts)

    def distance(
        self, activations: ArrayLike, classes: ArrayLike, *, leave_one_out: bool = False
    ) -> np.ndarray:
        """The negative log-likelihood of each row under the histograms of a class (Eq. 6e).

        Args:
            activations: (inputs, neurons).
            classes: (inputs,), the label of the class to measure each row against.
            leave_one_out: for rows that were fitted. It takes each out of the counts, and keeps the bin edges.

        Returns:
            (inputs,), in nats.
        """
        self._require_fitted()
        costs = self._slot_costs(left_out=1) if leave_one_out else self._costs
        return self._sum_over_neurons(costs, activations, classes)

    def contributions(self, activations: ArrayLike, classes: ArrayLike) -> np.ndarray:
        """Each neuron's share of the distance, (inputs, neurons). The arguments are as for `distance`."""
        self._require_fitted()
        profiles, class_indices = self._checked(activations, classes)
        shares = np.empty(profiles.shape)
        for part in batches(profiles.shape):
            batch = for_kernels(profiles[part])
            require_finite(batch, "Activations", part.start)
            shares[part] = self._costs[find_slots(batch, class_indices[part], self.bins_)]
        return shares

    def empty_bins(
        self, activations: ArrayLike, classes: ArrayLike, *, leave_one_out: bool = False
    ) -> np.ndarray:
        """(inputs,): how many of each row's neurons fall in an empty bin. The arguments are as for `distance`."""
        self._require_fitted()
        is_empty = (self.counts_ <= int(leave_one_out)) & self._is_counted
        return self._sum_over_neurons(is_empty.astype(np.float64), activations, classes).astype(np.int64)

    def histogram(self, label: Hashable, neuron: int) -> pd.DataFrame:
        """One neuron's histogram in the class `label`.

        Returns:
            A row for each bin, with its `left` and `right` edges, `count`, `probability` and `cost` in nats.
        """
        self._require_fitted()
        (k,) = self._class_indices(np.array([label]))
        width = self.bins_.width[k, neuron]
        numbers = self.bins_.first[k, neuron] + np.arange(self.bins_.size[k, neuron])
        if width == 0:
            left = right = numbers
        else:
            left = numbers * width
            right = (numbers + 1) * width
            if self.bins_.truncate:
                # Rounding towards zero moves the negative bins down, and makes bin 0 twice as wide.
                left[numbers <= 0] -= width
                right[numbers < 0] -= width

        slots = self.bins_.offset[k, neuron] + np.arange(len(numbers))
        costs = self._costs[slots]
        columns = {"left": left, "right": right, "count": self.counts_[slots]}
        return pd.DataFrame(columns).assign(probability=np.exp(-costs), cost=costs)

    def save(self, path: PathLike) -> None:
        """Write the options and the histograms as an .npz file of plain arrays."""
        self._require_fitted()
        stored = {
            "options": json.dumps(options_of(self)),
            "classes": self.classes_,
            "class_sizes": self.class_sizes_,
            "counts": self.counts_,
            "width": self.bins_.width,
            "first": self.bins_.first,
            "size": self.bins_.size,
        }
        save_archive(path, FORMAT, FORMAT_VERSION, stored)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote. It runs no code from the file."""
        with opened_archive(path, FORMAT, FORMAT_VERSION) as stored:
            model = cls(**json.loads(str(stored["options"])))
            size = stored["size"]
            # The compiled loops do not check their indices, so the shapes are checked here.
            if not (
                stored["width"].shape == stored["first"].shape == size.shape
                and len(size) == len(stored["classes"])
                and size.min() >= 1
                and (size + 1).sum() == len(stored["counts"])
            ):
                raise ValueError(f"{path} is damaged: its bins and its counts do not match.")
            bins = Bins.laid_out(stored["width"], stored["first"], size, truncate=model.binning == "truncate")
            return model._set_histograms(stored["classes"], stored["class_sizes"], bins, stored["counts"])

    def _fit_bins(self, profiles: Array, classes: np.ndarray, class_sizes: np.ndarray) -> Bins:
        """Bins of the chosen width that cover each neuron's range within each class."""
        low, high, spread = class_moments(profiles, classes, len(class_sizes))
        if self.spread == "printed":
            spread = spread / np.sqrt(class_sizes)[:, None]
        elif self.spread == "robust":
            spread = _robust_std(profiles, classes, spread)
        width = self.c * spread

        truncate = self.binning == "truncate"
        rounded = np.trunc if truncate else np.floor
        varies = low < high
        with np.errstate(all="ignore"):
            first = np.where(varies, rounded(low / width), low)
            size = np.where(varies, rounded(high / width) - first + 1, 1)
        if not size.sum() <= MAX_BINS:  # also if the sum is NaN
            raise BadInput(f"With c = {self.c:g} the histograms need over {MAX_BINS:,} bins. Raise c.")
        return Bins.laid_out(width, first, size, truncate=truncate)

    def _set_histograms(self, classes: np.ndarray, sizes: np.ndarray, bins: Bins, counts: np.ndarray) -> Self:
        """Become the fitted model with these `counts` (slots,), and compute the tables that scoring reads."""
        self.classes_ = classes
        self.class_sizes_ = sizes
        self.bins_ = bins
        self.widths_ = bins.width
        self.counts_ = counts
        self._index_of_label = {label: k for k, label in enumerate(classes.tolist())}
        takes_part = (bins.width > 0) | (self.constant_neurons == "exact")
        self._is_counted = np.repeat(takes_part, bins.size.ravel() + 1)  # (slots,)
        self._costs = self._slot_costs(left_out=0)
        return self

    def _slot_costs(self, left_out: int) -> np.ndarray:
        """(slots,): -ln(probability), after `left_out` inputs are taken out of each bin and of its total."""
        if self.normalization == "printed":
            totals = (self.class_sizes_.sum() - left_out) * len(self.classes_)
        else:
            slots_per_class = (self.bins_.size + 1).sum(axis=1)
            totals = np.repeat(self.class_sizes_ - left_out, slots_per_class)
        counts = self.counts_ - left_out
        probabilities = np.divide(counts, totals, out=np.full(len(counts), self.floor), where=counts > 0)
        # Subtracting from 0.0 gives a certain bin the cost 0.0, where negating would give -0.0.
        return np.where(self._is_counted, 0.0 - np.log(probabilities), 0.0)

    def _sum_over_neurons(self, table: np.ndarray, activations: ArrayLike, classes: ArrayLike) -> np.ndarray:
        """(inputs,): the sum of the entries of `table` (slots,) in which each row's activations fall."""
        profiles, class_indices = self._checked(activations, classes)
        summed = sum_slots if len(profiles) > arrays.FEW_ROWS else sum_slots_in_numpy
        totals = np.empty(len(profiles))

        def sum_batch(part: slice) -> None:
            totals[part] = summed(table, for_kernels(profiles[part]), class_indices[part], self.bins_)

        arrays.for_each_batch(profiles.shape, sum_batch)
        # The sum of a row that is not finite is NaN, and so is no other.
        require_finite(totals, "Activations")
        return totals

    def _checked(self, activations: ArrayLike, classes: ArrayLike) -> tuple[Array, np.ndarray]:
        """The activations as an array of the fitted width, and the index of each row's class."""
        profiles = _as_profiles(activations)
        if profiles.shape[1] != self.widths_.shape[1]:
            raise ValueError(
                f"These activations have {profiles.shape[1]} neurons, but the profiles were fitted on "
                f"{self.widths_.shape[1]}. Use the same model and layer."
            )
        return profiles, self._class_indices(one_label_per_row(classes, len(profiles)))

    def _class_indices(self, labels: np.ndarray) -> np.ndarray:
        try:
            return np.array([self._index_of_label[label] for label in labels.tolist()], np.int64)
        except KeyError as error:
            raise ValueError(
                f"There is no profile for class {error.args[0]!r}: no fitted row had that label. "
                "Fit with some, or leave its rows out."
            ) from None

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


def _as_profiles(activations: ArrayLike) -> Array:
    array = as_array(activations, "Activations")
    if array.ndim != 2:
        raise ValueError(f"Activations must have the shape (inputs, neurons), not {array.shape}.")
    return array


def _robust_std(profiles: Array, classes: np.ndarray, std: np.ndarray) -> np.ndarray:
    """The winsorised standard deviation of each class and neuron. `std` (classes, neurons) is the ordinary one."""
    robust = np.empty_like(std)
    for k in range(len(std)):
        members = np.asarray(profiles[np.flatnonzero(classes == k)], dtype=np.float64)
        low, high = np.percentile(members, ROBUST_PERCENTILES, axis=0)
        robust[k] = members.clip(low, high).std(axis=0)
    # A neuron that fires for under 1% of its class has nothing left after clipping. Nor has a constant one.
    keeps_spread = (robust > std / 100) & (std > 0)
    return np.where(keeps_spread, robust, std)


def options_of(holder: object) -> dict[str, Any]:
    """The arguments of a `ProfileModel`, read from the attributes of a model or of a run's settings."""
    return {name: getattr(holder, name) for name in _OPTIONS}


class Density(Protocol):
    """A model of each class's activations: a `ProfileModel`, or a baseline to compare it with."""

    classes_: np.ndarray

    def distance(self, activations: Any, classes: Any) -> np.ndarray: ...


class Distance:
    """A fitted density as a `Detector`. A predicted class that it was not fitted on gets the highest score."""

    def __init__(self, density: Density) -> None:
        self.density = density

    def score(self, trace: Trace) -> np.ndarray:
        return np.nan_to_num(distance_of(self.density, trace), nan=UNSEEN)


def distance_of(density: Density, trace: Trace) -> np.ndarray:
    """(inputs,): each input's distance from its predicted class, or NaN if that class was not fitted."""
    predictions = trace.predictions
    rows = _rows_of_fitted_classes(density, predictions)
    distances = np.full(len(trace), np.nan)
    distances[rows] = density.distance(Rows(trace.activations, rows), predictions[rows])
    return distances


def distance_table(
    model: ProfileModel, trace: Trace, name: str, origin: Split | None = None, *, leave_one_out: bool = False
) -> pd.DataFrame:
    """The distance of each input of a set from its predicted class, as `stats.by_class` reads it.

    Args:
        model: fitted.
        trace: of the set's inputs.
        name: of the set, such as "train" or "rotation".
        origin: the labelled images that the inputs are, or were made from. Without it, the labels are missing.
        leave_one_out: as for `ProfileModel.distance`.

    Returns:
        A row for each input, with the columns set, source, label, prediction, distance and empty_bins. The last
        two are missing where the predicted class was not fitted.
    """
    sources = np.arange(len(trace)) if origin is None else np.asarray(origin.rows)
    labels = pd.array([None] * len(trace) if origin is None else np.asarray(origin.labels), "Int64")
    predictions = trace.predictions
    table = pd.DataFrame({"set": name, "source": sources, "label": labels, "prediction": predictions})

    rows = _rows_of_fitted_classes(model, predictions)
    profiles = Rows(trace.activations, rows)
    distances = model.distance(profiles, predictions[rows], leave_one_out=leave_one_out)
    empty_bins = model.empty_bins(profiles, predictions[rows], leave_one_out=leave_one_out)
    table["distance"] = pd.Series(distances, index=rows)
    table["empty_bins"] = pd.Series(empty_bins, index=rows, dtype="Int64")
    return table


def _rows_of_fitted_classes(density: Density, predictions: np.ndarray) -> np.ndarray:
    if len(predictions) == 1:  # setting up `isin` takes longer than the distance of one input
        return np.flatnonzero(predictions.item() in density.classes_.tolist())
    return np.flatnonzero(np.isin(predictions, density.classes_))
