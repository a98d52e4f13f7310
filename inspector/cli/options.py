"""The options that verbs share, and what is done with them."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from inspector.cli.settings import read_settings
from inspector.cli.values import count, hertz, limit, methods, named, numbers, share
from inspector.dump import Dump, load, session_of
from inspector.ir.names import Name, on_command_line
from inspector.ir.units import UNITS
from inspector.numerics.names import METRICS
from inspector.profiling.profile import GROUPINGS
from inspector.render.exports import FORMATS

OK, FINDING, BAD_INPUT = 0, 1, 2
INCONCLUSIVE = BAD_INPUT

ERROR_COLUMNS = (*METRICS, "introduced", "allowed")
_LIMITS = ("max_slowdown", "max_error", "max_fallbacks", "max_memory_growth", "warmup")


def add_files(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a dump or a console log, or a folder or zip file with one")
    add_capture(parser)


def add_capture(parser: ArgumentParser, description: str | None = None, buffer: bool = True) -> None:
    files = parser.add_argument_group("the capture", description)
    files.add_argument("--record", metavar="FILE", help="the ETRecord")
    if buffer:
        files.add_argument("--program", metavar="FILE", help="the .pte file that ran; optional")
        files.add_argument("--buffer", metavar="FILE", help="the debug buffer")
    files.add_argument("--inputs", metavar="FILE", help="the inputs that the device ran: .pt, .npz or .safetensors")
    files.add_argument("--method", type=methods, help="the method to choose where several fit, or one a run: a,b,a")
    files.add_argument("--tick-unit", metavar="UNIT", help=f"what the clock counts: {', '.join(UNITS)} (default: ns)")
    files.add_argument("--clock-rate", metavar="HZ", type=hertz, help="to report cycles as time, such as 400MHz")


def add_table(parser: ArgumentParser, top: int = 20) -> None:
    parser.add_argument(
        "--format", choices=("table", *FORMATS), default="table", type=str.lower, help="all but table have every row"
    )
    parser.add_argument(
        "--top", metavar="N", type=count, default=top, help=f"how many to show; 0 for all (default: {top})"
    )


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("--run", metavar="N", type=int, default=0, help="counted from 0 (default: 0)")


def add_runs(parser: ArgumentParser) -> None:
    parser.add_argument("--runs", metavar="LIST", type=numbers, help="the runs to use, such as 0,5-9 (default: all)")
    parser.add_argument("--warmup", metavar="N", type=count, default=0, help="leave out each method's first runs")


def runs(arguments: Namespace) -> dict[str, Any]:
    return {"runs": arguments.runs, "warmup": arguments.warmup}


def add_unit(parser: ArgumentParser) -> None:
    parser.add_argument("--unit", help=f"what to report in: {', '.join(UNITS)} (default: ms, or cycles)")


def add_grouping(parser: ArgumentParser) -> None:
    parser.add_argument("--by", choices=GROUPINGS, default="op", help="what a row of the profile is (default: op)")


def add_policy(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "what is allowed", "NAME is an operator type, a module or a backend. Both repeat."
    )
    group.add_argument(
        "--allowed",
        metavar="[NAME=]ERROR",
        type=named(share),
        action="append",
        help="the relative L2 error that operators may add",
    )
    group.add_argument(
        "--precision",
        metavar="[NAME=]TYPE",
        type=named(str),
        action="append",
        help="float16 or bfloat16, if delegates compute in that",
    )
    _add_config(parser)


def add_limits(parser: ArgumentParser, config: bool = True) -> None:
    group = parser.add_argument_group("what is a regression")
    group.add_argument("--max-slowdown", metavar="SHARE", type=limit, help="such as 0.05 or 5%% (default: 10%%)")
    group.add_argument("--max-error", metavar="ERROR", type=limit, help="relative L2 (default: by element type)")
    group.add_argument("--max-fallbacks", metavar="N", type=count, help="operators that may leave a delegate")
    group.add_argument("--max-memory-growth", metavar="SHARE", type=limit, help="of the weights, or of the arena")
    group.add_argument("--warmup", metavar="N", type=count, help="leave out each method's first runs")
    if config:
        _add_config(parser)


def limits(arguments: Namespace) -> dict[str, Any]:
    flags = {name: value for name in _LIMITS if (value := getattr(arguments, name)) is not None}
    return {name: value for name, value in read_settings(arguments.config).items() if name in _LIMITS} | flags


def _add_config(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", type=Path, help="has [tool.inspector] (default: pyproject.toml)")


def add_float_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--float-model",
        metavar="SOURCE",
        help="the float model's .pt2, .onnx or .tflite, a float graph's label in the record, or a state dict's file",
    )


def add_reference(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--reference",
        choices=("replay", "float"),
        help="the record's graph (the default without --float-model), or the unquantized model",
    )
    add_float_model(parser)


def reference(arguments: Namespace) -> dict[str, Any]:
    return {"reference": arguments.reference, "float_model": arguments.float_model}


def add_output_choice(parser: ArgumentParser) -> None:
    parser.add_argument(
        "node",
        metavar="NODE",
        help="a node or module, whole or in part, or an instruction's number; module:1 is the module named 1",
    )
    parser.add_argument(
        "--run", metavar="N", type=int, help="counted from 0 (default: the first with a finding there, or else 0)"
    )
    parser.add_argument("--output-index", metavar="N", type=count, default=0, help="which of its outputs (default: 0)")
    parser.add_argument("--iteration", metavar="N", type=count, default=0, help="which pass of a loop (default: 0)")


def chosen_name(arguments: Namespace, dump: Dump) -> Name:
    trace = session_of(dump).recording.trace(arguments.run or 0, tensors=False)  # a run that crashed has none
    return on_command_line(trace.graph, arguments.node)


def policy(arguments: Namespace) -> dict[str, Any]:
    """A flag overrides the setting for its own name only."""
    settings, stated = read_settings(arguments.config), {}
    for option, default in (("allowed", "*"), ("precision", "delegate")):
        setting = settings.get(option, {})
        stated[option] = setting if isinstance(setting, dict) else {default: setting}
        stated[option] |= {name or default: value for name, value in getattr(arguments, option) or ()}
    return stated


def open_dump(arguments: Namespace) -> Dump:
    return load(arguments.path, buffer=arguments.buffer, program=arguments.program, **_capture(arguments))


def open_baseline(arguments: Namespace) -> Dump:
    """It shares every option but the buffer and the program."""
    return load(arguments.baseline, **_capture(arguments))


def _capture(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("record", "inputs", "method", "tick_unit", "clock_rate")}
