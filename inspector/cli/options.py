"""The options that verbs share, and what is done with them."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from inspector.analysis.profile import GROUPINGS
from inspector.analysis.units import UNITS
from inspector.dump import Dump
from inspector.loading import load
from inspector.views.exports import FORMATS

OK, FINDING, BAD_INPUT = 0, 1, 2
INCONCLUSIVE = BAD_INPUT


def add_files(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a dump, or a folder with a dump and its other files")
    files = parser.add_argument_group("the capture")
    files.add_argument("--record", metavar="FILE", help="the ETRecord")
    files.add_argument("--buffer", metavar="FILE", help="the debug buffer")
    files.add_argument("--inputs", metavar="FILE", help="the inputs that the device ran: .pt, .npz or .safetensors")
    files.add_argument("--method", help="the method to choose where a run could be of several")
    files.add_argument("--tick-unit", metavar="UNIT", help=f"what the clock counts: {', '.join(UNITS)} (default: ns)")


def add_table(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--format", choices=("table", *FORMATS), default="table", type=str.lower, help="all but table have every row"
    )
    parser.add_argument("--top", metavar="N", type=count, default=20, help="rows in a table; 0 for all (default: 20)")


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("--run", metavar="N", type=int, default=0, help="counted from 0 (default: 0)")


def add_unit(parser: ArgumentParser) -> None:
    parser.add_argument("--unit", help=f"what to report in: {', '.join(UNITS)} (default: ms, or cycles)")


def add_grouping(parser: ArgumentParser) -> None:
    parser.add_argument("--by", choices=GROUPINGS, default="op", help="what a row of the profile is (default: op)")


def count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def open_dump(arguments: Namespace) -> Dump:
    options = {name: getattr(arguments, name) for name in ("record", "buffer", "inputs", "method", "tick_unit")}
    return load(arguments.path, **options)
