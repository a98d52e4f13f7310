"""Parses the command line, runs one verb, and turns expected failures into exit statuses."""

import argparse
import difflib
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NoReturn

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

_OVERVIEW = """\
Find the operator that makes a model wrong or slow on a device.

From a dump that a device wrote: inspector VERB FOLDER
  diagnose      name the operator at fault, with its cause and source line
  profile       show where the time goes
  report        write the verdict, errors and times as one page

From a PyTorch model: call these in Python, or export it as a .pt2 file
  inspector.locate(model, inputs, on=target)
  inspector.repair(model, inputs, on=target)

From an .onnx, .tflite or .pt2 file: inspector VERB MODEL --on TARGET
  locate        run it on the target, and find the layer that goes wrong
  repair        find the cheapest change that makes it right

With nothing at hand:
  demo          look into a small real dump with a planted fault

More about a dump:
  info          list its files and runs
  errors        list each operator's error
  show          look at one output up close
  repro         write a test case of one output
  quantization  rank the quantizers by what they cost in accuracy
  tokens        show a language model's speed, and its first wrong token
  memory        show what weights, state and activations need
  plot          draw errors, times or memory
  export        write a trace or a table for another tool

To compare:
  diff          two dumps, to catch a regression
  batch         many dumps, to see what recurs on which devices
  compare       two files of tensors
"""
_MAIN_VERBS = (diagnose, profile, report, locate, repair, demo)
_OTHER_VERBS = (info, errors, show, repro, quantization, tokens, memory, plot, export, diff, batch, compare)
_VERBS = {verb.__name__.rpartition(".")[2]: verb for verb in (*_MAIN_VERBS, *_OTHER_VERBS)}


def main(argv: Sequence[str] | None = None) -> int:
    def run() -> int:
        gate.withdraw_verdicts(sys.argv[1:] if argv is None else argv)
        arguments = _parse(argv)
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


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="inspector",
        usage="%(prog)s VERB ...",
        description=_OVERVIEW,
        epilog="inspector VERB --help lists a verb's flags. -o is always where to write.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('dump-inspector')}")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", prog="inspector", help=argparse.SUPPRESS)
    for name, verb in _VERBS.items():
        # Without abbreviations, a flag added later cannot change what a script means.
        verb.configure(verbs.add_parser(name, description=verb.__doc__, allow_abbrev=False))
    arguments, unknown = parser.parse_known_args(argv)
    if arguments.verb is None:
        parser.exit(BAD_INPUT, parser.format_help())
    if unknown:
        _refuse(verbs.choices[arguments.verb], unknown)
    return arguments


def _refuse(parser: argparse.ArgumentParser, unknown: list[str]) -> NoReturn:
    flags = re.findall(r"--[\w-]+", parser.format_help())
    given = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    near = difflib.get_close_matches(given[0], flags, n=1, cutoff=0.7) if given else []
    parser.error(f"unrecognized arguments: {' '.join(unknown)}" + (f"; did you mean {near[0]}?" if near else ""))
