"""What a gate checked, as JUnit XML and as Markdown."""

import re
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

import pandas as pd

from inspector.render.exports import export
from inspector.render.text import printable

_ELEMENTS = {"failed": ("failure", "failures"), "inconclusive": ("error", "errors"), "skipped": ("skipped", "skipped")}
_MOST_ROWS = 50  # a pull request's comment has a limit on its size
_OPENINGS = re.compile(rb'### inspector \w+: |<\?xml [^>]*>\s*<testsuites name="inspector \w+"')


@dataclass(frozen=True)
class GateCheck:
    """One that could not be made is inconclusive if the verdict depends on it, and otherwise skipped."""

    name: str
    result: Literal["passed", "failed", "inconclusive", "skipped"]
    message: str


def junit(suite: str, checks: list[GateCheck], report: str) -> bytes:
    counts = {plural: sum(check.result == result for check in checks) for result, (_, plural) in _ELEMENTS.items()}
    totals = {"name": suite, "tests": str(len(checks))} | {name: str(count) for name, count in counts.items()}
    # Jenkins's schema allows the count of skipped tests on a suite, but not on the root.
    root = ElementTree.Element("testsuites", {name: value for name, value in totals.items() if name != "skipped"})
    cases = ElementTree.SubElement(root, "testsuite", totals)
    for check in checks:
        case = ElementTree.SubElement(cases, "testcase", classname=suite, name=printable(check.name))
        if check.result in _ELEMENTS:
            ElementTree.SubElement(case, _ELEMENTS[check.result][0], message=printable(check.message))
    ElementTree.SubElement(cases, "system-out").text = report
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def markdown(suite: str, verdict: str, checks: list[GateCheck], report: str) -> bytes:
    rows = [(check.name, check.result, check.message) for check in checks[:_MOST_ROWS]]
    table = export(pd.DataFrame(rows, columns=["check", "result", "what was found"]), "markdown")
    more = f"\n\n… and {len(checks) - len(rows):,} more" if len(checks) > len(rows) else ""
    fence = "`" * (1 + max(map(len, re.findall("`+", f"`` {report}"))))
    return f"### {suite}: {verdict}\n\n{table}{more}\n\n{fence}text\n{report}\n{fence}\n".encode()


def is_gate_file(head: bytes) -> bool:
    """Whether a file that starts with these bytes was made by `junit` or by `markdown`."""
    return _OPENINGS.match(head) is not None
