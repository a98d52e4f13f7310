"""Show a language model's speed, and the first token at which it parts from the reference or the float model."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.dump import session_of
from inspector.render.exports import export
from inspector.render.text import card_text
from inspector.render.tokens import tokens_card


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_reference(parser)
    options.add_unit(parser)
    options.add_table(parser)


def run(arguments: Namespace) -> int:
    found = session_of(options.open_dump(arguments)).generation(**options.reference(arguments), unit=arguments.unit)
    print(
        card_text(tokens_card(found), arguments.top)
        if arguments.format == "table"
        else export(found.runs, arguments.format)
    )
    return options.OK
