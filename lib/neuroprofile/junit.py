"""JUnit XML, for a CI server."""

from collections.abc import Sequence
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


def junit_xml(cases: Sequence[Case]) -> str:
    root = ElementTree.Element("testsuites", _counts(cases), name="neuroprofile")
    for title in dict.fromkeys(case.suite for case in cases):
        own = [case for case in cases if case.suite == title]
        suite = ElementTree.SubElement(root, "testsuite", _counts(own), name=printable(title))
        for case in own:
            names = {"classname": printable(case.group), "name": printable(case.name)}
            element = ElementTree.SubElement(suite, "testcase", names)
            if case.failure is not None:
                failure = ElementTree.SubElement(element, "failure", message=printable(case.failure))
                failure.text = "\n".join(map(printable, case.details))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _counts(cases: Sequence[Case]) -> dict[str, str]:
    failures = sum(case.failure is not None for case in cases)
    return {"tests": str(len(cases)), "failures": str(failures), "errors": "0"}
