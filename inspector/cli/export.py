"""Write a Chrome trace for Perfetto, node data for Model Explorer, or a table as Parquet."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from inspector.analysis.profile import TIMES
from inspector.cli import options
from inspector.dump import Dump
from inspector.exceptions import warn
from inspector.formats.writing import write_whole
from inspector.views.exports import parquet
from inspector.views.model_explorer import node_data
from inspector.views.trace import trace_chunks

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
    dump = options.open_dump(arguments)
    target = arguments.to or ("parquet" if arguments.output.suffix.lower() == ".parquet" else "trace")
    content: bytes | Iterable[bytes]
    if target == "trace":
        if (ticks_per_us := dump._clock.ticks_per("us")) is None:
            warn("the clock rate is unknown, so each cycle is written as a microsecond; give --clock-rate")
        content = trace_chunks(dump._timeline(**options.runs(arguments)), ticks_per_us or 1)
    elif target == "parquet":
        content = parquet(_table(dump, arguments))
    else:
        content = node_data(_table(dump, arguments), arguments.column).encode()
    write_whole(arguments.output, content, spare=dump._files.values())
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
