"""Compare saved tensors by name. Exits 1 if any differ, or if a name is on one side only."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from inspector.cli import options
from inspector.exceptions import InspectorError, warn
from inspector.numerics.names import METRICS, UNPAIRED
from inspector.render.exports import export

_NUMBERS = ("atol", "rtol", "qtol", "scale", *METRICS)
_SETTINGS = (*_NUMBERS, "combine", "equal_nan", "saturate", "clean")


def configure(parser: ArgumentParser) -> None:
    kinds = ".pt, .npy, .npz, .safetensors, raw .bin, Polygraphy's .json, or a folder"
    parser.add_argument("actual", metavar="A", type=Path, help=f"the actual tensors: {kinds}")
    parser.add_argument(
        "expected", metavar="B", type=Path, nargs="?", help="the expected ones; not for a saved failure or two runners"
    )
    parser.add_argument("--shape", type=_shape, help="of raw files, such as 1,3,224,224")
    parser.add_argument("--dtype", help="of raw files, such as float16")
    parser.add_argument("--map", action="store_true", help="also show where in the first failing tensor errors lie")
    rules = parser.add_argument_group("the tolerance", "As for inspector.Tolerance. A metric's flag is a bound on it.")
    for name in _NUMBERS:
        rules.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="X")
    rules.add_argument("--combine", choices=("sum", "both"))
    rules.add_argument("--no-equal-nan", dest="equal_nan", action="store_false", default=None)
    for name in ("--saturate", "--clean"):
        rules.add_argument(name, action="store_true", default=None)
    options.add_table(parser)


def run(arguments: Namespace) -> int:
    from inspector.comparing.comparison import compare, outcomes_of
    from inspector.comparing.text import comparison_text

    settings = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    actual, expected, tolerance, whole = (
        _both_sides(arguments) if arguments.expected else _sides_of_one(arguments.actual)
    )
    comparison = compare(actual, expected, tolerance=tolerance, **settings)
    frame = comparison.to_frame()
    paired = not frame["status"].isin(UNPAIRED).all()
    if arguments.format != "table":
        print(export(frame, arguments.format))
    else:
        print(comparison_text(comparison.passed, outcomes_of(comparison), frame, arguments.top))
        if arguments.map and frame["mismatches"].notna().any():
            print(f"\n{comparison.error_map().lstrip()}")
    if not paired:
        warn("no name is on both sides, so nothing was compared")
    if comparison.passed:
        return options.OK if whole else options.INCONCLUSIVE
    return options.FINDING if paired else options.INCONCLUSIVE


def _both_sides(arguments: Namespace) -> tuple[Any, Any, None, bool]:
    from inspector.comparing.saved_tensors import RawLayout, read_saved
    from inspector.comparing.trees import named_leaves

    raw = RawLayout(arguments.shape, arguments.dtype)
    actual, expected = (named_leaves(read_saved(path, raw)) for path in (arguments.actual, arguments.expected))
    if len(actual) == len(expected) == 1 and "" in (*actual, *expected):  # a bare tensor has no name to match
        name = max(*actual, *expected)
        return {name: actual.popitem()[1]}, {name: expected.popitem()[1]}, None, True
    return actual, expected, None, True


def _sides_of_one(path: Path) -> tuple[Any, Any, Any, bool]:
    """Both sides, the tolerance, and whether those are all that was compared."""
    from inspector.comparing.failure_files import is_failure, unpack_failure
    from inspector.comparing.saved_tensors import RawLayout, read_runners, read_saved

    if (runners := read_runners(path)) is not None and len(runners) == 2:
        return runners[0][1], runners[1][1], None, True
    if runners is not None or not is_failure(content := read_saved(path, RawLayout(None, None))):
        raise InspectorError(f"{path}: neither a saved failure nor the results of two runners; give a second file")
    actual, expected, tolerance, custom = unpack_failure(content, str(path))
    if custom:
        warn(f"{path}: {', '.join(custom)} cannot be checked again, since only tensors and numbers are saved")
    return actual, expected, tolerance, not custom


def _shape(text: str) -> tuple[int, ...]:
    sizes = [size for size in re.split(r"[\s,xX]+", text.strip("()[] ")) if size]
    if not all(size.isdecimal() for size in sizes):
        raise ArgumentTypeError(f"{text!r} is not a shape such as 1,3,224,224")
    return tuple(map(int, sizes))
