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
    recording, runs = session_of(dump).recording, dump.runs(unit=arguments.unit)
    if arguments.format == "table":
        print(info_text(recording.files, runs, recording.words, arguments.top))
    else:
        print(export(runs, arguments.format))
    return options.OK
