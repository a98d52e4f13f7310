"""Name what is wrong between the model and its output, with cause and source line. Exits 1 on a finding or a NaN."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING

from inspector.cli import gate, options
from inspector.dump import session_of
from inspector.render.exports import export

if TYPE_CHECKING:
    from inspector.accuracy.diagnosis.findings import Findings


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_policy(parser)
    add_output(parser)


def add_output(parser: ArgumentParser) -> None:
    options.add_table(parser, top=8)
    parser.add_argument("--findings", action="store_true", help="with --format, all findings, not only the culprits")
    gate.add_files(parser)


def run(arguments: Namespace) -> int:
    policy, session = options.policy(arguments), session_of(options.open_dump(arguments))
    return finish(arguments, session.findings(**policy), session.recording.files.values())


def finish(arguments: Namespace, findings: "Findings", read: Iterable[str | None]) -> int:
    """Prints and writes them, and returns the exit status. The files that were `read` are never replaced."""
    from inspector.accuracy.diagnosis.findings import FAULTY, HEALTHY
    from inspector.render.diagnosis import diagnosis_checks, diagnosis_text, verdict_label

    report = diagnosis_text(findings, arguments.top)
    if arguments.format == "table":
        print(report)
    else:
        print(export(findings.table if arguments.findings else findings.culprits, arguments.format))
        print(report, file=sys.stderr)  # the table alone cannot say what was checked
    verdict = verdict_label(findings)
    gate.write_files(arguments, verdict, diagnosis_checks(findings), report, read)
    if findings.verdict == FAULTY or findings.nan_in_output:
        return options.FINDING
    return options.OK if findings.verdict == HEALTHY else options.INCONCLUSIVE
