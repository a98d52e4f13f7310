"""Name the operators at fault, with the likely cause and the source line. Exits 1 on a fault or a NaN in an output."""

import sys
from argparse import ArgumentParser, Namespace

from inspector.cli import gate, options
from inspector.dump import session_of
from inspector.render.exports import export


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_policy(parser)
    options.add_table(parser, top=8)
    gate.add_files(parser)


def run(arguments: Namespace) -> int:
    from inspector.accuracy.diagnosis.findings import FAULTY, HEALTHY
    from inspector.render.diagnosis import diagnosis_checks, diagnosis_text

    policy, session = options.policy(arguments), session_of(options.open_dump(arguments))
    findings = session.findings(**policy)
    report = diagnosis_text(findings, arguments.top)
    if arguments.format == "table":
        print(report)
    else:
        print(export(findings.culprits, arguments.format))
        print(report, file=sys.stderr)  # the table alone cannot say what was checked
    verdict = f"{findings.verdict}, with a NaN in an output" if findings.nan_in_output else findings.verdict
    gate.write_files(arguments, verdict, diagnosis_checks(findings), report, session.recording.files.values())
    if findings.verdict == FAULTY or findings.nan_in_output:
        return options.FINDING
    return options.OK if findings.verdict == HEALTHY else options.INCONCLUSIVE
