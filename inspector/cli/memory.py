"""Show what a program needs for weights, state and activations. PATH may also be the .pte file alone."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.dump import session_of
from inspector.exceptions import warn
from inspector.profiling.memory import GROUPINGS, memory
from inspector.render.exports import export
from inspector.render.memory import SIZES, memory_cards
from inspector.render.text import card_text
from inspector.runtimes.loading import open_program


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    parser.add_argument("--by", choices=GROUPINGS, help="what a row is (default: a summary, or tensor with --format)")
    options.add_table(parser, top=10)


def run(arguments: Namespace) -> int:
    found = memory(open_program(arguments.path) or session_of(options.open_dump(arguments)).recording)
    if arguments.format == "table":
        print(
            "\n\n".join(card_text(card, arguments.top, SIZES) for card in memory_cards(found, arguments.by or "kind"))
        )
    else:
        print(export(found.table(arguments.by or "tensor"), arguments.format))
        for note in found.notes:
            warn(note)
    return options.OK
