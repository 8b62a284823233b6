"""The failures in a run's suites, as one table to filter."""

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.changes.suite import CASE_COLUMNS
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.explore.probe import Probe
from neuroprofile.run.folder import Run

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
