"""What the verbs that judge write for a CI system."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from inspector.exceptions import InspectorError
from inspector.io.writing import WholeFiles, write_whole
from inspector.render.checks import GateCheck, is_gate_file, junit, markdown

_HEAD_BYTES = 200
_NO_VERDICT = "The command stopped before it had a verdict. Its log says why."


def add_files(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("for CI")
    group.add_argument("--junit", metavar="FILE", type=Path, help="also write JUnit XML")
    group.add_argument("--summary", metavar="FILE", type=Path, help="also write Markdown for a pull request")


def write_files(
    arguments: Namespace, verdict: str, checks: list[GateCheck], report: str, read: Iterable[str | None]
) -> None:
    """Writes both files or neither."""
    suite, spare = f"inspector {arguments.verb}", [*read, str(arguments.config or "pyproject.toml")]
    with WholeFiles(spare) as files:
        if arguments.junit:
            files.write(arguments.junit, junit(suite, checks, report))
        if arguments.summary:
            files.write(arguments.summary, markdown(suite, verdict, checks, report))


def withdraw_verdicts(argv: Sequence[str]) -> None:
    """Replaces an earlier run's verdict with an error, in the files that the command line names.

    This comes before all else, so that no pass outlives a mistyped flag, an error or a killed process. Nobody knows
    yet which files are inputs, so only one that a gate wrote is touched.
    """
    if "-h" in argv or "--help" in argv:
        return
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--junit", "--summary"):
        parser.add_argument(flag, type=Path, nargs="?")
    named, rest = parser.parse_known_args(argv)
    verb = rest[0] if rest and rest[0].isalpha() else "command"
    suite, checks = f"inspector {verb}", [GateCheck("verdict", "inconclusive", _NO_VERDICT)]
    if _has_verdict(named.junit):
        _replace(named.junit, junit(suite, checks, _NO_VERDICT))
    if _has_verdict(named.summary):
        _replace(named.summary, markdown(suite, "error", checks, _NO_VERDICT))


def _has_verdict(path: Path | None) -> bool:
    """A log that the shell sends our output to is not ours, whatever it starts with."""
    if path is None:
        return False
    with suppress(OSError):
        if path.is_file() and not any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2)):
            with path.open("rb") as file:
                return is_gate_file(file.read(_HEAD_BYTES))
    return False


def _replace(path: Path, content: bytes) -> None:
    try:
        write_whole(path, content)
    except InspectorError:  # a full disk still lets a file be emptied. Writing the real verdict reports the trouble
        with suppress(OSError):
            os.truncate(path, 0)
