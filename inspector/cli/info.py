"""List a dump's files and runs."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.views.exports import export
from inspector.views.info import info_text


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_unit(parser)
    options.add_table(parser)


def run(arguments: Namespace) -> int:
    dump = options.open_dump(arguments)
    runs = dump.runs(unit=arguments.unit)
    print(
        info_text(dump._files, runs, arguments.top) if arguments.format == "table" else export(runs, arguments.format)
    )
    return options.OK
