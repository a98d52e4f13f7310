"""Write a pytest case of one output for its kernel's author. After locate, it runs on the real runtime."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from inspector.cli import options


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_output_choice(parser)
    parser.add_argument("-o", "--folder", type=Path, default=Path("repro"), help="where to write it (default: repro)")
    options.add_policy(parser)


def run(arguments: Namespace) -> int:
    dump, chosen = options.open_dump(arguments), {"output": arguments.output, "iteration": arguments.iteration}
    name = options.chosen_name(arguments, dump)
    print(*dump.repro(name, arguments.folder, arguments.run, **chosen, **options.policy(arguments)), sep="\n")
    return options.OK
