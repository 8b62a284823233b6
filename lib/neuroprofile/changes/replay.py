"""The outcome of replaying a suite, for a terminal and for a CI server."""

import re
from xml.etree import ElementTree

import pandas as pd

from neuroprofile.changes.geometric import Change

# XML cannot hold these, and a terminal would obey some of them.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def failure_rates(outcome: pd.DataFrame, class_names: list[str]) -> str:
    """Tables by family and by class, and the overall rate. `outcome` comes from `Suite.replay`."""
    if outcome.empty:
        return "The suite has no cases."
    names = _printable(class_names)
    named = outcome.sort_values("label", kind="stable")
    groupings = {
        "family": outcome.groupby(outcome.family.map(lambda name: _printable([name])[0]), sort=False),
        "class": named.groupby(named.label.map(lambda k: f"{k} {names[k]}"), sort=False),
    }
    blocks = []
    for title, groups in groupings.items():
        rates = groups.failed.agg(cases="size", failed="sum", rate="mean").rename_axis(
            index=None, columns=title
        )
        blocks.append(rates.to_string(formatters={"rate": "{:.1%}".format}))
    total = f"{outcome.failed.sum():,} of {len(outcome):,} cases fail ({outcome.failed.mean():.1%})."
    return "\n\n".join([*blocks, total])


def junit_xml(outcome: pd.DataFrame, class_names: list[str]) -> str:
    """A test suite for each family, and a test case for each image."""
    names = _printable(class_names)

    def counts(rows: pd.DataFrame) -> dict[str, str]:
        return {"tests": str(len(rows)), "failures": str(int(rows.failed.sum())), "errors": "0"}

    root = ElementTree.Element("testsuites", counts(outcome), name="neuroprofile")
    for family, rows in outcome.groupby("family", sort=False):
        title = _printable([str(family)])[0]
        suite = ElementTree.SubElement(root, "testsuite", counts(rows), name=title)
        for row in rows.itertuples():
            change = Change.of(row)
            how = str(change) if change != Change() else f"strength {row.strength:.3g}"
            case = ElementTree.SubElement(suite, "testcase", classname=f"{title}.{names[row.label]}")
            case.set("name", f"image {row.source}: {how}")
            if row.failed:
                ElementTree.SubElement(
                    case, "failure", message=f"expected {names[row.label]}, got {names[row.replayed]}"
                )
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _printable(names: list[str]) -> list[str]:
    return [_CONTROL_CHARACTERS.sub("\ufffd", name) for name in names]
