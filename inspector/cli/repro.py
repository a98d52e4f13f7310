"""Write a pytest case of one output for its kernel's author. After locate, it runs on the real runtime."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from inspector.cli import options


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_output_choice(parser)
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", type=_folder, default="repro", help="where to write it (default: repro)"
    )
    options.add_policy(parser)


def run(arguments: Namespace) -> int:
    dump, chosen = options.open_dump(arguments), {"output": arguments.output_index, "iteration": arguments.iteration}
    name = options.chosen_name(arguments, dump)
    print(*dump.repro(name, arguments.output, arguments.run, **chosen, **options.policy(arguments)), sep="\n")
    return options.OK


def _folder(text: str) -> Path:
    """In Python, `output=1` chooses an output. Taken for a folder, it would give a test of the wrong one."""
    if text.isdecimal():
        raise ArgumentTypeError(f"for output {text} of the node, give --output-index {text}; for a folder, ./{text}")
    return Path(text)
