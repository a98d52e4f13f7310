"""Show where the time goes. Needs only the dump; the record adds modules and source lines."""

from argparse import ArgumentParser, Namespace

from inspector.cli import options
from inspector.views.exports import export
from inspector.views.summaries import profile_text


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    options.add_grouping(parser)
    options.add_unit(parser)
    options.add_table(parser)


def run(arguments: Namespace) -> int:
    dump = options.open_dump(arguments)
    profile = dump.profile(by=arguments.by, unit=arguments.unit)
    if arguments.format == "table":
        print(profile_text(profile, dump.runs(unit=arguments.unit), arguments.top))
    else:
        print(export(profile, arguments.format))
    return options.OK
