"""This model against an earlier one, prediction by prediction.

Both met the same inputs under the same transformations. So only the inputs on which they disagree widen an interval.
"""

import pandas as pd

from neuroprofile.audit.findings import GALLERY_SIZE, Findings
from neuroprofile.audit.outcomes import Traced, clean_rows
from neuroprofile.stats.estimates import paired_difference, share
from neuroprofile.stats.robustness import UNCHANGED

SHOWN_FOR_A_FAMILY = 3  # newly wrong inputs, which fill one row of the page


def measure_differences(traced: Traced, paired: pd.DataFrame, slice_columns: pd.DataFrame) -> Findings:
    """This model's accuracy minus the earlier one's: by family, by class and by slice. Also the newly wrong inputs.

    Args:
        traced: for the gallery.
        paired: the outcomes that both audits have, with the column earlier_right.
        slice_columns: the user's columns, indexed by source. It may be empty.
    """
    findings = Findings()
    figures = findings.figures
    clean = clean_rows(paired)

    by_family = pd.DataFrame([_family_row(name, rows) for name, rows in paired.groupby("change", sort=False)])
    findings.tables["against"] = by_family
    figures.add(by_family, None, "difference")

    by_class = _greatest_fall_first(
        [{"class": label} | _difference(rows) for label, rows in clean.groupby("label")]
    )
    findings.tables["against_classes"] = by_class
    figures.add_worst(by_class, "against.worst_class", "difference")

    if len(slice_columns):
        by_slice = _by_slice(clean, slice_columns)
        findings.tables["against_slices"] = by_slice
        figures.add(by_slice, "against.slices.{column}.{slice}.accuracy", "difference")
        figures.add_worst(by_slice, "against.worst_slice", "difference")

    figures["against.newly_wrong"] = share(clean.earlier_right & ~clean.right, clean.group)
    # The clean inputs first, and within those the most confident.
    newly_wrong = paired[paired.earlier_right & ~paired.right].sort_values(
        ["images", "doubt"], ascending=[False, True]
    )
    # Those whose clean input is still classified correctly come first, since there the transformation is the cause.
    transformed = newly_wrong[newly_wrong.change != UNCHANGED].sort_values(
        "was_right", ascending=False, kind="stable"
    )
    shown = transformed.drop_duplicates(["change", "source"]).groupby("change").head(SHOWN_FOR_A_FAMILY)
    newly_wrong = newly_wrong.filter(
        ["change", "how", "source", "file", "changed_file", "label", "prediction", "confidence"]
    )
    findings.tables["newly_wrong"] = newly_wrong
    findings.galleries["newly_wrong_most"] = traced.gallery(
        newly_wrong.drop_duplicates("source").head(GALLERY_SIZE)
    )
    findings.galleries["newly_wrong_transformed"] = traced.gallery(newly_wrong.loc[shown.index])
    return findings


def _difference(rows: pd.DataFrame) -> dict[str, float]:
    """The columns n, difference, difference_low and difference_high."""
    return {"n": len(rows)} | paired_difference(rows.right, rows.earlier_right, rows.group).columns(
        "difference"
    )


def _family_row(name: str, rows: pd.DataFrame) -> dict[str, object]:
    """With the numbers of predictions that have become wrong ("broken") and right ("mended"), and the figure's key."""
    return {
        "change": name,
        "n": len(rows),
        "earlier": rows.earlier_right.mean(),
        "accuracy": rows.right.mean(),
        **_difference(rows),
        "broken": (rows.earlier_right & ~rows.right).sum(),
        "mended": (rows.right & ~rows.earlier_right).sum(),
        "key": "against.accuracy" if name == UNCHANGED else f"against.changes.{name}.accuracy",
    }


def _by_slice(clean: pd.DataFrame, slice_columns: pd.DataFrame) -> pd.DataFrame:
    table = []
    for column, values in slice_columns.items():
        for value, rows in clean.groupby(clean.source.map(values)):
            table.append({"column": column, "slice": value} | _difference(rows))
    return _greatest_fall_first(table)


def _greatest_fall_first(rows: list[dict]) -> pd.DataFrame:
    return pd.DataFrame(rows).sort_values("difference", kind="stable", ignore_index=True)
