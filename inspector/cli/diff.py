"""Show what changed from one dump to another: operators, delegation, time, values and memory.

Exits 1 on a regression, and 2 if it is inconclusive.
"""

import sys
from argparse import ArgumentParser, Namespace

from inspector.cli import gate, options
from inspector.dump import session_of
from inspector.render.exports import export

_TABLES = ("operators", "latency", "modules", "outputs", "errors", "accuracy", "memory")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", help="a dump, a folder with one, or an op_statistic.csv")
    parser.add_argument("path", metavar="CANDIDATE", help="the same, of the build in question")
    options.add_capture(parser, "Each applies to both dumps.", buffer=False)
    options.add_limits(parser)
    options.add_float_model(parser)
    parser.add_argument("--table", choices=_TABLES, default=_TABLES[0], help="what --format gives (default: operators)")
    options.add_table(parser, top=8)
    gate.add_files(parser)
    parser.set_defaults(buffer=None, program=None)


def run(arguments: Namespace) -> int:
    from inspector.diffing.changes import PASSED, REGRESSED
    from inspector.diffing.limits import Limits
    from inspector.render.diff import diff_checks, diff_text

    limits = options.limits(arguments)
    old, new = (session_of(dump) for dump in (options.open_baseline(arguments), options.open_dump(arguments)))
    found = new.changes_from(old, Limits.stated(**limits), arguments.float_model)
    report = diff_text(found, arguments.top)
    if arguments.format == "table":
        print(report)
    else:
        print(export(getattr(found, arguments.table), arguments.format))
        print(report, file=sys.stderr)
    read = [*old.recording.files.values(), *new.recording.files.values(), arguments.float_model]
    gate.write_files(arguments, found.verdict, diff_checks(found), report, read)
    return {PASSED: options.OK, REGRESSED: options.FINDING}.get(found.verdict, options.INCONCLUSIVE)
