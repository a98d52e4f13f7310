"""Name the operators at fault, with the likely cause and the source line. Exits 1 on a fault or a NaN in an output."""

import sys
from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.views.exports import export


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_policy(parser)
    options.add_table(parser, top=8)


def run(arguments: Namespace) -> int:
    from inspector.analysis.diagnosis.findings import FAULTY, HEALTHY
    from inspector.views.diagnosis import diagnosis_text

    findings = options.open_dump(arguments).diagnose(**options.policy(arguments))._findings
    if arguments.format == "table":
        print(diagnosis_text(findings, arguments.top))
    else:
        print(export(findings.culprits, arguments.format))
        print(diagnosis_text(findings, arguments.top), file=sys.stderr)  # the table alone cannot say what was checked
    if findings.verdict == FAULTY or findings.nan_in_output:
        return options.FINDING
    return options.OK if findings.verdict == HEALTHY else options.INCONCLUSIVE
