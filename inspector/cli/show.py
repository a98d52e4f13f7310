"""Explain one output: its metrics, its worst elements, and a map of where the errors lie."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.dump import session_of
from inspector.render.exports import export


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_output_choice(parser)
    parser.add_argument("--accumulated", action="store_true", help="include the errors of the operators before it")
    options.add_policy(parser)
    options.add_table(parser, top=10)


def run(arguments: Namespace) -> int:
    from inspector.render.closeup import closeup_text

    dump, chosen = options.open_dump(arguments), (arguments.run, arguments.output_index, arguments.iteration)
    name = options.chosen_name(arguments, dump)
    closeup = session_of(dump).output_detail(name, *chosen, arguments.accumulated, **options.policy(arguments))
    if arguments.format == "table":
        print(closeup_text(closeup, arguments.top))
    else:
        print(export(closeup.contrast.worst(0), arguments.format))
    return options.OK
