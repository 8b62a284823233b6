"""JUnit XML, in which a CI server shows an audit's gates or a suite's cases as tests."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from neuroprofile.display import printable


class Case(NamedTuple):
    """One test. `group` is its class name in the XML, `failure` says why it failed, and `details` are more lines."""

    suite: str
    group: str
    name: str
    failure: str | None
    details: Sequence[str] = ()


def remove_earlier(path: Path | None) -> None:
    """Remove the file if an earlier command of ours wrote it.

    Call this before anything can fail, or a CI server would show the earlier results as this command's.
    """
    if path and path.is_file():
        with path.open("rb") as file:
            is_ours = re.match(rb'<\?xml.*\n<testsuites .*name="neuroprofile"', file.read(200))
        if is_ours:
            path.unlink()


def junit_xml(cases: Sequence[Case], seconds: float) -> str:
    """The XML document. The cases share `seconds` evenly, since they are judged together."""
    case_seconds = seconds / max(1, len(cases))
    root = ElementTree.Element("testsuites", _counts(cases, case_seconds), name="neuroprofile")
    for title in dict.fromkeys(case.suite for case in cases):
        members = [case for case in cases if case.suite == title]
        suite = ElementTree.SubElement(
            root, "testsuite", _counts(members, case_seconds), name=printable(title)
        )
        for case in members:
            names = {"classname": printable(case.group), "name": printable(case.name)}
            element = ElementTree.SubElement(suite, "testcase", names, time=f"{case_seconds:.3f}")
            if case.failure is not None:
                failure = ElementTree.SubElement(element, "failure", message=printable(case.failure))
                failure.text = "\n".join(map(printable, [case.failure, *case.details]))  # GitLab shows this
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _counts(cases: Sequence[Case], case_seconds: float) -> dict[str, str]:
    return {
        "tests": str(len(cases)),
        "failures": str(sum(case.failure is not None for case in cases)),
        "errors": "0",
        "time": f"{case_seconds * len(cases):.3f}",
    }
