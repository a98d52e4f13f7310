"""Show a language model's speed, and the first token at which it parts from the reference or the float model."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.dump import session_of
from inspector.exceptions import warn
from inspector.render.exports import export
from inspector.render.text import card_text
from inspector.render.tokens import failure_texts, tokens_card


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_reference(parser)
    options.add_unit(parser)
    options.add_table(parser)


def run(arguments: Namespace) -> int:
    found = session_of(options.open_dump(arguments)).generation(**options.reference(arguments), unit=arguments.unit)
    if arguments.format == "table":
        print(card_text(tokens_card(found), arguments.top))
    else:
        print(export(found.runs, arguments.format))
        for failure in failure_texts(found):
            warn(failure)
    return options.INCONCLUSIVE if found.is_inconclusive else options.OK
