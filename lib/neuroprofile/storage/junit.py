"""JUnit XML, for a CI server."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from neuroprofile.display import printable


class Case(NamedTuple):
    """`failure` is why it failed, if it did, and `details` are lines that say more."""

    suite: str
    group: str
    name: str
    failure: str | None
    details: Sequence[str] = ()


def remove_earlier(path: Path | None) -> None:
    """Before anything can fail, or a CI server would show the last command's results as this one's."""
    if path and path.is_file():
        with path.open("rb") as file:
            is_ours = re.match(rb'<\?xml.*\n<testsuites .*name="neuroprofile"', file.read(200))
        if is_ours:
            path.unlink()


def junit_xml(cases: Sequence[Case], seconds: float) -> str:
    """The cases share the time evenly, since they are judged together."""
    each = seconds / max(1, len(cases))
    root = ElementTree.Element("testsuites", _counts(cases, each), name="neuroprofile")
    for title in dict.fromkeys(case.suite for case in cases):
        own = [case for case in cases if case.suite == title]
        suite = ElementTree.SubElement(root, "testsuite", _counts(own, each), name=printable(title))
        for case in own:
            names = {"classname": printable(case.group), "name": printable(case.name)}
            element = ElementTree.SubElement(suite, "testcase", names, time=f"{each:.3f}")
            if case.failure is not None:
                failure = ElementTree.SubElement(element, "failure", message=printable(case.failure))
                failure.text = "\n".join(map(printable, [case.failure, *case.details]))  # GitLab shows this
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _counts(cases: Sequence[Case], each: float) -> dict[str, str]:
    failures = sum(case.failure is not None for case in cases)
    counts = {"tests": str(len(cases)), "failures": str(failures), "errors": "0"}
    return counts | {"time": f"{each * len(cases):.3f}"}
