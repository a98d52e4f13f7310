"""Show what changed from one dump to another: operators, delegation, time and values. Exits 1 on a regression."""

import sys
from argparse import ArgumentParser, Namespace

from inspector.cli import gate, options
from inspector.views.exports import export

_TABLES = ("operators", "latency", "modules", "outputs", "errors")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", help="a dump, a folder with one, or an op_statistic.csv")
    parser.add_argument("path", metavar="CANDIDATE", help="the same, of the build in question")
    options.add_capture(parser, "Each applies to both dumps.", buffer=False)
    options.add_limits(parser)
    parser.add_argument("--table", choices=_TABLES, default=_TABLES[0], help="what --format gives (default: operators)")
    options.add_table(parser, top=8)
    gate.add_files(parser)
    parser.set_defaults(buffer=None, program=None)


def run(arguments: Namespace) -> int:
    from inspector.views.diff import PASSED, REGRESSED, diff_checks, diff_text
    from inspector.workflows.diffing import diff

    limits = options.limits(arguments)
    dumps = options.open_baseline(arguments), options.open_dump(arguments)
    found = diff(*dumps, **limits)
    report = diff_text(found._changes, arguments.top)
    if arguments.format == "table":
        print(report)
    else:
        print(export(getattr(found, arguments.table), arguments.format))
        print(report, file=sys.stderr)
    read = [name for dump in dumps for name in dump._files.values()]
    gate.write_files(arguments, found.verdict, diff_checks(found._changes), report, read)
    return {PASSED: options.OK, REGRESSED: options.FINDING}.get(found.verdict, options.INCONCLUSIVE)
