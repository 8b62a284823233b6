"""What a run's or an audit's network and detectors make of one changed test image."""

import timeit
from dataclasses import dataclass

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.changes.geometric import Change, apply_change
from neuroprofile.changes.suite import CASE_COLUMNS
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, UNSEEN
from neuroprofile.detectors.histograms import ProfileModel, distance_of, options_of
from neuroprofile.runs.folder import Run
from neuroprofile.runs.manifest import AUDIT
from neuroprofile.trace import Trace

SETS: tuple[str, ...] = ("train", "test", "noise", "rotation")
_NO_DISTANCES = pd.DataFrame(columns=["set", "prediction", "distance"], dtype=float)
_ROTATION_STEPS = (3, 5, 10, 15, 30)


@dataclass(frozen=True, eq=False)
class Reading:
    """One changed image. `activations`, `costs` and `novelty_shares` have a value for each neuron.

    Where the predicted class has no profile, `distance` is NaN and `costs` None. Without a monitor, `p_value`
    is NaN. `novelty_shares` is None then too, and also for a class that the monitor never saw. Without an
    error model, `risk` is NaN.
    """

    image: np.ndarray
    label: int
    prediction: int
    confidence: float
    activations: np.ndarray
    distance: float
    costs: np.ndarray | None
    p_value: float
    novelty_shares: np.ndarray | None
    risk: float


class Probe:
    """Everything of a folder that the explorer needs, read once. A `row` is a place in `testing`.

    An audit has the distances of its test images alone, and no training profiles to fit again.
    """

    def __init__(self, run: Run) -> None:
        has, is_audit = run.manifest.has, run.manifest.kind == AUDIT
        self.dataset, self.testing, self.net = run.dataset, run.split("test"), run.classifier(layers=True)
        self.n_neurons = self.net.trace(self.testing.images[:0]).activations.shape[1]
        self.profiles = run.profiles() if has("profiles.npz") else None
        self.monitor = run.monitor() if has("monitor.npz") else None
        self.errors = run.errors(self.net) if has("errors.npz") else None
        self.can_refit = not is_audit
        if is_audit:
            self.no_monitor, self.sets = "None: the audit had too few images.", SETS[1:2]
            self._fill = run.facts("data/design")["draws"]["border"]
            table = run.table("real_distances") if self.profiles else _NO_DISTANCES
        else:
            self.no_monitor, self.sets = "None in this run: stage 08_monitor adds it.", SETS
            self._fill, table = run.fill(run.settings_of("04_derive_data").border), run.table("distances")
            self._fitted = run.counted("train", run.settings_of("03_density").correct_only)[0]
            self._fitted_places = np.searchsorted(run.split("train").rows, self._fitted.rows)
            self._activations = run.trace("train").activations
        self.distances = table[table["set"].isin(self.sets)].dropna(subset="distance")
        self._sorted = {
            key: np.sort(group.distance) for key, group in self.distances.groupby(["prediction", "set"])
        }

    def rows_of(self, label: int) -> np.ndarray:
        return np.flatnonzero(self.testing.labels == label)

    def distances_of(self, k: int) -> dict[str, np.ndarray]:
        """For each set, the sorted distances of its images that were predicted as class `k`."""
        return {name: self._sorted.get((k, name), np.empty(0)) for name in self.sets}

    def read(self, row: int, change: Change) -> Reading:
        image = self._changed(row, change)
        trace = self.net.trace(image)
        k = int(trace.predictions[0])
        profiles = self.profiles if self.profiles and k in self.profiles.classes_ else None
        return Reading(
            image=image[0],
            label=int(self.testing.labels[row]),
            prediction=k,
            confidence=float(trace.probabilities.max()),
            activations=trace.activations[0],
            distance=float(self._distances(trace)[0]),
            costs=profiles.contributions(trace.activations, [k])[0] if profiles else None,
            p_value=float(self.monitor.p_value(trace)[0]) if self.monitor else np.nan,
            novelty_shares=self._novelty_shares(trace),
            risk=float(self.errors.risk(image)[0]) if self.errors else np.nan,
        )

    def whole_rotation(self, row: int, change: Change, step: int) -> pd.DataFrame:
        """Angle, distance, confidence and "fails" from -180° to 180°, at the shift and scale of `change`."""
        angles = np.arange(-180, 181, step)
        turned = [self._changed(row, change._replace(rotate=float(angle))) for angle in angles]
        trace = self.net.trace(np.concatenate(turned))
        return pd.DataFrame(
            {
                "angle": angles,
                "distance": self._distances(trace),
                "confidence": trace.probabilities.max(axis=1),
                "fails": trace.predictions != self.testing.labels[row],
            }
        )

    def rotation_step_within(self, seconds: float) -> int:
        """The finest step at which a whole rotation takes about that long here, or else the coarsest."""
        coarsest = _ROTATION_STEPS[-1]
        # The least of three, since the first call also compiles.
        taken = min(timeit.repeat(lambda: self.whole_rotation(0, Change(), coarsest), repeat=3, number=1))
        return next((step for step in _ROTATION_STEPS if taken * coarsest / step <= seconds), coarsest)

    def refitted(self, k: int, neuron: int, c: float) -> ProfileModel:
        """A model of one neuron in class `k`, fitted as the run's was but for the bin width `c`."""
        # Counts stay shares of the class: the printed normalization needs every other class too.
        options = options_of(self.profiles)
        options.update(c=c, normalization="class")
        model = ProfileModel(**options)
        rows = self._fitted_places[self._fitted.labels == k]
        return model.fit(self._activations[rows, neuron][:, None], np.full(len(rows), k))

    def _distances(self, trace: Trace) -> np.ndarray:
        return distance_of(self.profiles, trace) if self.profiles else np.full(len(trace), np.nan)

    def _changed(self, row: int, change: Change) -> np.ndarray:
        return apply_change(self.testing.images[row : row + 1], change, self._fill)

    def _novelty_shares(self, trace: Trace) -> np.ndarray | None:
        if self.monitor is None or self.monitor.parts(trace)[0][0] == UNSEEN:
            return None
        return self.monitor.contributions(trace)[0]


SUITE_STAGES = {"suite": "07_transformations", "evasion_suite": "08_monitor"}


def stored_failures(run: Run, probe: Probe) -> pd.DataFrame:
    """The suites' cases, each with its "image" and "p_value". Those of the evasion suite are family "evasion"."""
    tables = []
    for name in SUITE_STAGES:
        if run.manifest.has(f"{name}.npz"):
            suite = run.suite(name)
            table = suite.cases.assign(image=list(suite.images[:]), p_value=_p_values(probe, suite.images[:]))
            tables.append(table.assign(family="evasion") if name == "evasion_suite" else table)
    if not tables:
        return pd.DataFrame(columns=[*CASE_COLUMNS, "image", "p_value"])
    return pd.concat(tables, ignore_index=True)


def matching(
    failures: pd.DataFrame, *, label: int | None = None, family: str | None = None, unflagged: bool = False
) -> pd.DataFrame:
    """The failures of one true class, of one family, and that the monitor lets pass. None means any."""
    keep = np.ones(len(failures), bool)
    if label is not None:
        keep &= failures.label.to_numpy() == label
    if family is not None:
        keep &= failures.family.to_numpy() == family
    if unflagged:
        keep &= failures.p_value.to_numpy() > FALSE_ALARM_RATE
    return failures[keep]


def _p_values(probe: Probe, images: np.ndarray) -> np.ndarray:
    p_values = np.full(len(images), np.nan)
    if probe.monitor:
        for part in batches(images.shape):
            p_values[part] = probe.monitor.p_value(probe.net.trace(images[part]))
    return p_values
