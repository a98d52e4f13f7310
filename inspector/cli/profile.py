"""Show where the time goes. Needs only the dump; the record adds modules and source lines."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options, values
from inspector.dump import session_of
from inspector.profiling.profile import Query
from inspector.render.exports import export
from inspector.render.profile import profile_text, statistics_text
from inspector.render.text import top_rows


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_grouping(parser)
    parser.add_argument("--depth", metavar="N", type=values.count, help="group by module, down to this depth")
    parser.add_argument("--module", metavar="NAME", help="only this module, with all that it holds")
    options.add_runs(parser)
    parser.add_argument("--allocations", action="store_true", help="show allocations by allocator instead")
    options.add_unit(parser)
    options.add_table(parser)


def run(arguments: Namespace) -> int:
    dump, chosen = options.open_dump(arguments), options.runs(arguments)
    session = session_of(dump)
    by = "module" if arguments.depth is not None and arguments.by == "op" else arguments.by
    if arguments.allocations:
        frame = dump.allocations()
    else:
        frame = dump.profile(by=by, unit=arguments.unit, depth=arguments.depth, module=arguments.module, **chosen)
    if arguments.format != "table":
        print(export(frame, arguments.format))
    elif arguments.allocations:
        print(
            top_rows(frame, arguments.top) if len(frame) else "No allocation was recorded; only applications do that."
        )
    elif session.recording.totals is not None:
        print(statistics_text(frame, arguments.top))
    elif frame.empty:
        print("Nothing fell back to the CPU.")
    else:
        by_op = frame if by == "op" and not arguments.module else dump.profile(unit=arguments.unit, **chosen)
        by_op = by_op.merge(frame[["method", "phase"]].drop_duplicates())
        card = session.profile_card(by_op, Query(unit=arguments.unit, **chosen))
        unit = session.recording.clock.unit(arguments.unit)
        print(profile_text(card, frame, session.recording.words, unit, arguments.top))
    return options.OK
