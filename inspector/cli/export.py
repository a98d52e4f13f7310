"""Write a Chrome trace for Perfetto, node data for Model Explorer, or a table as Parquet."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from inspector.cli import options
from inspector.dump import Dump, session_of
from inspector.exceptions import InspectorError, warn
from inspector.io.writing import write_whole
from inspector.profiling.profile import TIMES
from inspector.render.chrome_trace import trace_chunks
from inspector.render.exports import node_data, parquet

_TABLES = ("profile", "errors", "runs", "events", "nodes", "allocations", "quantization")


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, required=True)
    parser.add_argument(
        "--to", choices=("trace", "model-explorer", "parquet"), help="default: parquet for a .parquet file, else trace"
    )
    parser.add_argument("--table", choices=_TABLES, help="default: that which has --column, else profile")
    parser.add_argument("--column", default="self_time", help="for Model Explorer (default: self_time)")
    options.add_run(parser)
    options.add_runs(parser)
    options.add_unit(parser)


def run(arguments: Namespace) -> int:
    suffix = arguments.output.suffix.lower()
    target = arguments.to or ("parquet" if suffix == ".parquet" else "trace")
    if suffix == ".csv":
        raise InspectorError("export writes no CSV; use `inspector errors` or `inspector profile` with --format csv")
    if target == "trace" and arguments.table:
        raise InspectorError("a trace holds no table; write --table to a .parquet file, or give --to")
    dump = options.open_dump(arguments)
    session = session_of(dump)
    content: bytes | Iterable[bytes]
    if target == "trace":
        if (ticks_per_us := session.recording.clock.ticks_per("us")) is None:
            warn("the clock rate is unknown, so each cycle is written as a microsecond; give --clock-rate")
        content = trace_chunks(session.timeline(**options.runs(arguments)), ticks_per_us or 1)
    elif target == "parquet":
        content = parquet(_table(dump, arguments))
    else:
        content = node_data(_table(dump, arguments), arguments.column).encode()
    write_whole(arguments.output, content, spare=session.recording.files.values())
    print(arguments.output)
    return options.OK


def _table(dump: Dump, arguments: Namespace) -> pd.DataFrame:
    name = arguments.table or ("profile" if arguments.column in (*TIMES, "share", "count") else "errors")
    if name == "profile":
        return dump.profile(unit=arguments.unit, **options.runs(arguments))
    if name == "errors":
        return dump.errors(arguments.run).assign(method=dump.runs()["method"].iloc[arguments.run])
    table: pd.DataFrame = dump.runs(unit=arguments.unit) if name == "runs" else getattr(dump, name)()
    return table
