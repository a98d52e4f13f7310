"""List a dump's files and runs."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.dump import session_of
from inspector.render.exports import export
from inspector.render.info import info_text


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_unit(parser)
    options.add_table(parser)


def run(arguments: Namespace) -> int:
    dump = options.open_dump(arguments)
    files, runs = session_of(dump).recording.files, dump.runs(unit=arguments.unit)
    print(info_text(files, runs, arguments.top) if arguments.format == "table" else export(runs, arguments.format))
    return options.OK
