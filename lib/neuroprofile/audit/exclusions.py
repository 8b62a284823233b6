"""The test inputs that an audit leaves out, because they would make its figures too good or too certain.

Those are duplicates of a training input or of another test input, and inputs whose group, such as their patient, is
also in the training set. `--despite repeats` keeps them all. Empty inputs are always left out, as scoring rejects them.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import child_seed
from neuroprofile.audit.findings import GALLERY_SIZE, Findings, Gallery
from neuroprofile.audit.groups import FEWEST_GROUPS, is_in_training, notes_on_groups
from neuroprofile.changes.kinds import InputKind
from neuroprofile.data.dataset import Dataset, Split, file_names
from neuroprofile.data.duplicates import IN_TRAINING
from neuroprofile.data.input_set import InputSet
from neuroprofile.display import counted, listed

# With fewer inputs, nothing can be both fitted and evaluated. With so few, the error model has only two folds.
MIN_KEPT = 3


class Kept(NamedTuple):
    """The test inputs that remain.

    Attributes:
        positions: (kept,), ascending, among the inputs that were given.
        stand_ins: (given,), as in `Subject`.
        groups: (kept,), each one's group, numbered from 0.
        findings: the table and the gallery of duplicates, and notes on all that was left out.
    """

    positions: np.ndarray
    stand_ins: np.ndarray
    groups: np.ndarray
    findings: Findings


def exclude(
    test: Split,
    test_set: InputSet,
    train_set: InputSet | None,
    group_ids: np.ndarray,
    slices: pd.DataFrame,
    kind: InputKind,
    dataset: Dataset,
    settings: Any,
) -> Kept:
    """Decide which inputs of `test`, a sample of `test_set`, remain. `group_ids` has an entry for each of them."""
    # For each input: its own position if it stays, that of the input that it duplicates, or IN_TRAINING.
    originals = np.full(len(test), IN_TRAINING)  # which also leaves out an empty input
    is_empty = kind.are_empty(test.images)
    present = np.flatnonzero(~is_empty)
    matches, table, notes = check_duplicates(
        test[present], test_set, train_set, type(kind), dataset, settings
    )
    originals[present] = np.where(matches == IN_TRAINING, IN_TRAINING, present[matches])
    findings = Findings(notes=notes, facts={"empty": int(is_empty.sum())})
    if is_empty.any():
        empty = test[is_empty]
        findings.tables["empty"] = pd.DataFrame({"source": empty.rows, "label": empty.labels})
        notes.append(
            f"The audit left out {counted(len(empty), f'empty {kind.noun}')}, "
            f"in {'rows' if len(empty) > 1 else 'row'} {listed(empty.rows)} of the test set, counting from 0. "
            f"A watch rejects every empty {kind.noun}."
        )
    if table is not None:
        findings.tables["duplicates"] = table
        findings.galleries["duplicates_shown"] = _duplicate_gallery(table, test_set, train_set)

    if settings.group:
        compared_set = None if "repeats" in (settings.despite or ()) else train_set
        notes += notes_on_groups(test_set, compared_set, settings.group)
        shares_group = is_in_training(group_ids, compared_set, settings.group)
        if shares_group.any():
            n_newly_left_out = (shares_group & (originals == np.arange(len(test)))).sum()
            # A duplicate of such an input is left out as a training input too.
            originals = np.where(shares_group | shares_group[originals], IN_TRAINING, originals)
            count = counted(n_newly_left_out, f"test {kind.noun}")
            notes.append(f"The audit left out {count} whose {settings.group} is also in the training set.")

    positions = np.flatnonzero(originals == np.arange(len(test)))
    groups, distinct_ids = pd.factorize(group_ids[positions])
    if settings.group and len(distinct_ids) < FEWEST_GROUPS:
        raise ValueError(
            f"--group needs at least {FEWEST_GROUPS} groups, but the test set has {len(distinct_ids)} values of "
            f"{settings.group} that are not in the training set. For a column with few values, use --by. "
            "To keep the groups that are in the training set, give --despite repeats."
        )
    if len(positions) < MIN_KEPT:
        raise ValueError(
            f"The test set has only {len(positions)} different inputs once duplicates are left out."
        )
    if emptied := [f"{column} = {value}" for column, value in empty_slices(slices, test.rows[positions])]:
        notes.append(
            f"These slices have no test {kind.noun} left, so the results do not cover them: {listed(sorted(emptied))}."
        )

    stand_ins = _stand_ins(positions, len(test), child_seed(settings.seed, "stand-ins"))
    return Kept(positions=positions, stand_ins=stand_ins, groups=groups, findings=findings)


class DuplicateCheck(NamedTuple):
    """`originals` is as in `Duplicates`, and `table` lists each duplicate beside its match."""

    originals: np.ndarray
    table: pd.DataFrame | None
    notes: list[str]


def check_duplicates(
    test: Split,
    test_set: InputSet,
    train_set: InputSet | None,
    kind: type[InputKind],
    dataset: Dataset,
    settings: Any,
) -> DuplicateCheck:
    """Look for duplicates in `test`, a sample of `test_set`. Under --despite repeats there is no table."""
    if "repeats" in (settings.despite or ()):
        note = (
            "Because of --despite repeats, the audit kept any test inputs that duplicate a training input or "
            "each other. If there are such duplicates, the results are too optimistic."
        )
        return DuplicateCheck(originals=np.arange(len(test)), table=None, notes=[note])
    train = train_set.split() if train_set else None
    duplicates = kind.duplicates(test, train)
    duplicates.require_unseen(kind.noun)

    pairs = duplicates.pairs
    rows = test.rows[pairs.position]
    match_sources = []
    match_files = []
    for match_set, position in zip(pairs.match_set, pairs.match_position, strict=True):
        split, data = (train, train_set) if train and train_set and match_set == "train" else (test, test_set)
        match_sources.append(split.rows[position])
        match_files += file_names(data.names, [split.rows[position]])
    table = pd.DataFrame(
        {
            "source": rows,
            "file": file_names(test_set.names, rows),
            "label": pairs.label,
            "label_name": [dataset.class_names[label] for label in pairs.label],
            "match_set": pairs.match_set,
            "match_source": match_sources,
            "match_file": match_files,
            "match_label": pairs.match_label,
            "match_label_name": [dataset.class_names[label] for label in pairs.match_label],
            "identical": pairs.identical,
        }
    )
    return DuplicateCheck(originals=duplicates.originals, table=table, notes=duplicates.notes(kind.noun))


def empty_slices(slices: pd.DataFrame, sources: np.ndarray) -> list[tuple[str, str]]:
    """The column and the value of each slice that has none of these sources."""
    kept = slices.reindex(sources)
    return [(column, value) for column in slices for value in sorted(set(slices[column]) - set(kept[column]))]


def _stand_ins(positions: np.ndarray, n_given: int, seed: int) -> np.ndarray:
    """`Subject.stand_ins`, from the `positions` of the kept inputs among the given ones.

    A left-out input is replaced by a random kept one, and not by the one that it duplicates. A picture that the set
    holds a hundred times would otherwise get a hundred times the transformed copies.
    """
    is_kept = np.isin(np.arange(n_given), positions)
    stand_ins = np.empty(n_given, np.int64)
    stand_ins[is_kept] = np.arange(len(positions))
    stand_ins[~is_kept] = np.resize(np.random.default_rng(seed).permutation(len(positions)), (~is_kept).sum())
    return stand_ins


def _duplicate_gallery(duplicates: pd.DataFrame, test_set: InputSet, train_set: InputSet | None) -> Gallery:
    """A few duplicates beside their matches. Those that are not identical come first, since a reader may doubt them."""
    shown = duplicates.sort_values("identical", kind="stable").head(GALLERY_SIZE).reset_index(drop=True)
    matches = []
    for pair in shown.itertuples():
        match_set = train_set if train_set and pair.match_set == "train" else test_set
        matches.append(match_set.images[[pair.match_source]][0])
    return Gallery(
        cases=shown.assign(how=np.where(shown.identical, "identical", "nearly identical")),
        before=np.array([test_set.images[[source]][0] for source in shown.source], test_set.images.dtype),
        after=np.array(matches, object if test_set.images.dtype == object else None),
    )
