"""Show a language model's speed, and the first token at which it parts from the reference or the float model."""

from argparse import ArgumentParser, Namespace
from typing import Any

from inspector.cli import options
from inspector.dump import session_of
from inspector.exceptions import InspectorError, warn
from inspector.io.extras import optional_module
from inspector.render.exports import export
from inspector.render.text import card_text, first_line
from inspector.render.tokens import failure_texts, tokens_card


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    parser.add_argument("--tokenizer", metavar="NAME", help="its folder, or its name on Hugging Face, to show the text")
    options.add_reference(parser)
    options.add_unit(parser)
    options.add_table(parser)


def run(arguments: Namespace) -> int:
    session, tokenizer = session_of(options.open_dump(arguments)), _tokenizer(arguments.tokenizer)
    found = session.generation(**options.reference(arguments), unit=arguments.unit).with_text(tokenizer)
    if arguments.format == "table":
        print(card_text(tokens_card(found), arguments.top))
    else:
        print(export(found.runs, arguments.format))
        for failure in failure_texts(found):
            warn(failure)
    return options.INCONCLUSIVE if found.is_inconclusive else options.OK


def _tokenizer(name: str | None) -> Any:
    if name is None:
        return None
    try:
        return optional_module("transformers", "transformers").AutoTokenizer.from_pretrained(
            name, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise InspectorError(f"{name}: no tokenizer ({first_line(error)}); give its folder or its name") from None
