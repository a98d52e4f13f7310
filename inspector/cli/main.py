"""Parses the command line, runs one verb, and turns expected failures into exit statuses."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version

from inspector.cli import (
    batch,
    compare,
    demo,
    diagnose,
    diff,
    errors,
    export,
    gate,
    info,
    locate,
    memory,
    plot,
    profile,
    quantization,
    repair,
    report,
    repro,
    show,
    tokens,
)
from inspector.cli.options import BAD_INPUT
from inspector.exceptions import InspectorError, InspectorWarning, as_command
from inspector.render.text import printable

_VERBS = {
    verb.__name__.rpartition(".")[2]: verb
    for verb in (
        info,
        diagnose,
        locate,
        repair,
        report,
        show,
        repro,
        errors,
        quantization,
        profile,
        tokens,
        memory,
        diff,
        batch,
        compare,
        plot,
        export,
        demo,
    )
}


def main(argv: Sequence[str] | None = None) -> int:
    def run() -> int:
        gate.withdraw_verdicts(sys.argv[1:] if argv is None else argv)
        arguments = _parser().parse_args(argv)
        status: int = _VERBS[arguments.verb].run(arguments)
        return status

    return guarded(run)


def guarded(run: Callable[[], int]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that lacks a character
    doubts: list[str] = []
    try:
        with warnings.catch_warnings(), as_command():
            warnings.simplefilter("default", InspectorWarning)
            warnings.showwarning = lambda message, *_, **__: doubts.append(str(message))
            status = run()
        sys.stdout.flush()
        _tell(doubts)
    except InspectorError as error:
        _tell([doubt for doubt in doubts if not doubt.startswith(str(error))], error)
        return BAD_INPUT
    except BrokenPipeError:  # the reader, such as head, has all it wants
        _drop_output()
        return 141
    except OSError as error:
        _drop_output()
        _tell(doubts, f"{error.filename or 'a file or the output'}: {error.strerror or error}")
        return BAD_INPUT
    except MemoryError:
        _tell(doubts, "out of memory; close other programs, or capture fewer runs")
        return BAD_INPUT
    except KeyboardInterrupt:
        return 130
    return status


def _drop_output() -> None:
    """If it cannot be written, Python would try again at exit, and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _tell(doubts: list[str], error: Exception | str | None = None) -> None:
    """Warnings come last, where a long table cannot push them off the screen."""
    for message in [*(f"warning: {doubt}" for doubt in doubts), *filter(None, [error])]:
        print(f"inspector: {printable(message)}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inspector", description="Find the operator that makes a model wrong or slow on a device."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('dump-inspector')}")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for name, verb in _VERBS.items():
        # Without abbreviations, a flag added later cannot change what a script means.
        verb.configure(verbs.add_parser(name, help=verb.__doc__, description=verb.__doc__, allow_abbrev=False))
    return parser
