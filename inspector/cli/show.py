"""Explain one output: its metrics, its worst elements, and a map of where the errors lie."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.views.exports import export


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_output_choice(parser)
    parser.add_argument("--accumulated", action="store_true", help="include the errors of the operators before it")
    options.add_policy(parser)
    options.add_table(parser, top=10)


def run(arguments: Namespace) -> int:
    from inspector.analysis.closeup import close_up
    from inspector.views.closeup import closeup_text

    dump = options.open_dump(arguments)
    evidence, key = options.chosen_output(dump, arguments)
    judge, reference = dump._replayers(**options.policy(arguments))
    closeup = close_up(evidence, judge, reference, key, arguments.accumulated, dump._collector.previous(evidence))
    if arguments.format == "table":
        print(closeup_text(closeup, arguments.top))
    else:
        print(export(closeup.contrast.worst(0), arguments.format))
    return options.OK
