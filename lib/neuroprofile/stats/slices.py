"""Finds the parts of a test set on which a model performs worse.

A *slice* is named by the user, through a column such as the camera or the site. A *weak spot* is discovered: a
tail of a trait such as brightness, or a cluster of the network's activations.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy

from neuroprofile.stats.effect_sizes import SIZE_LIMITS
from neuroprofile.stats.estimates import effective_size, share
from neuroprofile.stats.robustness import FEWEST_IN_A_CLASS, UNCHANGED, reweighted

MEASURES = ("accuracy", "changed_accuracy", "accepted", "wrong")
SIGNIFICANCE = 0.025  # family-wise and one-sided, which matches the lower end of a 95% interval
TAIL_SHARES = (0.1, 0.25, 0.4)  # of the inputs, at either end of a trait, that form a candidate; by trial
CLUSTER_COUNTS = (3, 6, 12)  # for k-means, from coarse to fine; chosen by trial
MAX_WEAK_SPOTS = 4  # each further one makes the test of all of them stricter
MIN_SPOT_SIZE = 10  # inputs, both inside a weak spot and outside it
MIN_ERROR_GAP = 0.05  # between the error rates inside and outside; a smaller one is not worth reporting
CLASS_PRIOR_INPUTS = 20  # imaginary inputs at the overall error rate, which steady a small class's rate
# A trait describes a weak spot only if it sets the spot apart by at least a medium effect.
MIN_CLIFFS_DELTA = SIZE_LIMITS["small"]

# A possible weak spot: its trait, side and limit, and then a mask (inputs,) of its members.
Candidate = tuple[tuple[str, str, float], np.ndarray]


def by_slice(outcomes: pd.DataFrame, columns: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """The `MEASURES` of each slice, with the lowest accuracy first.

    Args:
        outcomes: as `stats.robustness` describes them, with the further columns `risk` and `fitted_on`.
        columns: a row for each source input. Each value of each column names a slice.
        threshold: the highest risk that is accepted, or 0 if none is.

    Returns:
        A row for each slice, with the clean `accuracy`, the `changed_accuracy` under transformations, the
        coverage (`accepted`) and the error rate among accepted predictions (`wrong`). `clearly_worse` says
        whether the slice has more errors than the other inputs, by Fisher's exact test with Bonferroni's
        correction.
    """
    all_clean = outcomes[outcomes.change == UNCHANGED]
    table = []
    for column in columns:
        values = outcomes.source.map(columns[column])
        clean_values = values[outcomes.change == UNCHANGED]
        for value, rows in outcomes.groupby(values):
            row = {"column": column, "slice": value, **_slice_measures(rows, threshold)}
            row["p_value"] = _fisher_p_value(all_clean, (clean_values == value).to_numpy())
            table.append(row)
    slices = pd.DataFrame(table).sort_values("accuracy", kind="stable", ignore_index=True)
    is_significant = slices.pop("p_value") <= SIGNIFICANCE / len(slices)
    return slices.assign(clearly_worse=is_significant & (slices.n >= FEWEST_IN_A_CLASS))


def _slice_measures(rows: pd.DataFrame, threshold: float) -> dict[str, float]:
    """The number of clean inputs and the `MEASURES`, from the outcomes of one slice."""
    clean = rows[rows.change == UNCHANGED]
    transformed = rows[rows.change != UNCHANGED]
    accuracy = share(clean.right, clean.group)
    # The risk is evaluated only on inputs that its model was not fitted on, and only if it accepts anything.
    held_out = clean[~clean.fitted_on & (threshold > 0)]
    is_accepted = held_out.risk <= threshold
    accepted = held_out[is_accepted]
    return {
        "n": len(clean),
        **accuracy.columns("accuracy"),
        **reweighted(transformed, accuracy.value).columns("changed_accuracy"),
        **share(is_accepted, held_out.group).columns("accepted"),
        **share(~accepted.right, accepted.group).columns("wrong"),
    }


def _fisher_p_value(rows: pd.DataFrame, inside: np.ndarray) -> float:
    """The one-sided p-value for more errors among the rows `inside` than among the others."""
    if inside.all():
        return 1.0
    counts = []
    for side in (rows[inside], rows[~inside]):
        n_errors, n = _effective_errors(side)
        counts.append((n_errors, n - n_errors))
    return scipy.stats.fisher_exact(counts, alternative="greater").pvalue


def candidates(
    traits: pd.DataFrame, activations: np.ndarray, is_discovery: np.ndarray, seed: int
) -> Iterator[Candidate]:
    """The possible weak spots: both tails of each trait, and the k-means clusters of the activations.

    Args:
        traits: a row for each input, and a numeric column for each trait.
        activations: (inputs, features), perhaps in fewer dimensions than the layer has.
        is_discovery: (inputs,), a mask of the discovery split. Only these inputs set the limits and the clusters.
        seed: for k-means.
    """
    # scikit-learn takes seconds to import, and scoring does without it.
    from sklearn.cluster import KMeans

    for trait, values in traits.items():
        for tail in TAIL_SHARES:
            low, high = values[is_discovery].quantile([tail, 1 - tail])
            yield (str(trait), "under", low), (values < low).to_numpy()
            yield (str(trait), "over", high), (values > high).to_numpy()

    n_distinct = len(np.unique(activations[is_discovery], axis=0))
    for n_clusters in CLUSTER_COUNTS:
        if n_distinct < MIN_SPOT_SIZE * n_clusters:
            break
        clusters = KMeans(n_clusters, random_state=seed).fit(activations[is_discovery]).predict(activations)
        for cluster in range(n_clusters):
            yield ("profile", "cluster", np.nan), clusters == cluster


def weak_spots(
    rows: pd.DataFrame, masks: list[Candidate], is_discovery: np.ndarray
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """The candidates that have more errors than their mix of classes explains.

    A few are chosen on the discovery split. They are then tested on the other inputs, with Bonferroni's
    correction, so that the search cannot inflate the significance. An input belongs to at most one spot.

    Args:
        rows: a row for each clean input, with the columns `label`, `right` and `group`.
        masks: from `candidates`.
        is_discovery: (inputs,), a mask of the discovery split.

    Returns:
        A table with a row for each confirmed spot, and a mask (inputs,) of each one's members. `n` counts all
        the members. The spot's `accuracy`, and that of the `others`, come from outside the discovery split.
    """
    chosen = _choose_spots(rows, masks, is_discovery)
    table = []
    members = []
    unassigned = np.ones(len(rows), bool)
    for description, mask in chosen:
        if _excess_errors_p_value(rows, mask, unassigned & ~is_discovery) > SIGNIFICANCE / len(chosen):
            continue
        spot = mask & unassigned
        members.append(spot)
        unassigned &= ~mask
        inside = rows[spot & ~is_discovery]
        others = rows[unassigned & ~is_discovery]
        accuracy = share(inside.right, inside.group)
        table.append((len(members), *description, spot.sum(), *accuracy[:3], others.right.mean()))
    columns = ["spot", "trait", "side", "limit", "n", "accuracy", "accuracy_low", "accuracy_high", "others"]
    return pd.DataFrame(table, columns=columns), members


def typical_traits(traits: pd.DataFrame, members: list[np.ndarray]) -> pd.DataFrame:
    """For each weak spot, the trait that best tells its members from the other inputs, by Cliff's delta.

    This gives a person something to look for in a cluster of activations. It describes, and is no test.

    Args:
        traits: a row for each input, and a numeric column for each trait.
        members: a mask (inputs,) for each spot.

    Returns:
        A row for each spot, with the `typical_trait` and its median inside the spot (`typical_median`) and
        outside it (`others_median`). The row is empty if no trait reaches `MIN_CLIFFS_DELTA`.
    """
    ranks = traits.rank()
    table: list[tuple] = []
    for inside in members:
        # Cliff's delta is the difference of the two sides' mean ranks, over half the number of inputs.
        sizes = (2 * (ranks[inside].mean() - ranks[~inside].mean()) / len(ranks)).abs()
        if not (sizes >= MIN_CLIFFS_DELTA).any():
            table.append((None, np.nan, np.nan))
            continue
        trait = sizes.idxmax()
        table.append((trait, traits[trait][inside].median(), traits[trait][~inside].median()))
    return pd.DataFrame(table, columns=["typical_trait", "typical_median", "others_median"])


def _choose_spots(rows: pd.DataFrame, masks: list[Candidate], is_discovery: np.ndarray) -> list[Candidate]:
    """Greedily take the most significant candidate, each time among the inputs that no earlier one holds."""
    chosen: list[Candidate] = []
    remaining = is_discovery
    while masks and len(chosen) < MAX_WEAK_SPOTS:
        p_values = [_excess_errors_p_value(rows, mask, remaining) for _, mask in masks]
        if min(p_values) > SIGNIFICANCE:
            break
        description, mask = masks[np.argmin(p_values)]
        chosen.append((description, mask))
        remaining = remaining & ~mask
    return chosen


def _excess_errors_p_value(rows: pd.DataFrame, mask: np.ndarray, among: np.ndarray) -> float:
    """A one-sided binomial test, on the rows `among`, of the errors in `mask` against their classes' error rates.

    It gives 1 if either side of the mask is too small, or if their error rates are too close to matter.
    """
    inside = mask[among]
    if min(inside.sum(), (~inside).sum()) < MIN_SPOT_SIZE:
        return 1.0
    wrong = 1 - rows.right[among].astype(float)
    if wrong[inside].mean() - wrong[~inside].mean() < MIN_ERROR_GAP:
        return 1.0

    by_class = wrong.groupby(rows.label[among])
    class_errors = by_class.transform("sum") + CLASS_PRIOR_INPUTS * wrong.mean()
    class_rates = class_errors / (by_class.transform("size") + CLASS_PRIOR_INPUTS)
    n_errors, n = _effective_errors(rows[among & mask])
    return float(scipy.stats.binom.sf(n_errors - 1, n, class_rates[inside].mean()))


def _effective_errors(rows: pd.DataFrame) -> tuple[int, int]:
    """The number of errors and of rows, both scaled down so that each group of dependent rows counts as one."""
    n = int(effective_size(rows.group))
    error_rate = (~rows.right).mean()
    return round(error_rate * n), n
