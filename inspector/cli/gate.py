"""What the verbs that judge write for a CI system."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from inspector.io.writing import write_whole
from inspector.render.checks import GateCheck, junit, markdown


def add_files(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("for CI")
    group.add_argument("--junit", metavar="FILE", type=Path, help="also write JUnit XML")
    group.add_argument("--summary", metavar="FILE", type=Path, help="also write Markdown for a pull request")


def write_files(
    arguments: Namespace, verdict: str, checks: list[GateCheck], report: str, read: Iterable[str | None]
) -> None:
    suite, spare = f"inspector {arguments.verb}", [*read, str(arguments.config or "pyproject.toml")]
    if arguments.junit:
        write_whole(arguments.junit, junit(suite, checks, report), spare)
    if arguments.summary:
        write_whole(arguments.summary, markdown(suite, verdict, checks, report), spare)
