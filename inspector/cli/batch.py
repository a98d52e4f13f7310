"""Analyse every dump under a folder into Parquet tables, and show what recurs on which devices."""

import os
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from inspector.cli import options, values
from inspector.ir.units import Clock, unit_named
from inspector.render.exports import export


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("root", metavar="FOLDER", type=Path, help="holds a folder for each device, with its dumps")
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, default=Path("batch"), help="default: batch")
    parser.add_argument(
        "--device-level", metavar="N", type=values.count, default=1, help="how many folders name a device (default: 1)"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--workers", metavar="N", type=values.count, help="local processes (default: one a core)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="of a Dask cluster that sees the same files")
    options.add_capture(parser, "Each applies to every dump.", buffer=False)
    parser.add_argument("--warmup", metavar="N", type=values.count, default=0, help="runs to leave out of the profile")
    options.add_policy(parser)
    options.add_table(parser, top=8)


def run(arguments: Namespace) -> int:
    from inspector.batch import jobs, running, tables, workers
    from inspector.render.batch import batch_text

    Clock(unit_named(arguments.tick_unit or "ns"), arguments.clock_rate)  # refused once, not for every dump
    keywords = {
        "load": {name: getattr(arguments, name) for name in ("method", "tick_unit", "clock_rate")},
        "profile": {"warmup": arguments.warmup},
        "diagnose": options.policy(arguments),
    }
    found = jobs.find_jobs(arguments.root, arguments.output, {"record": arguments.record, "inputs": arguments.inputs})
    runner = partial(workers.run_locally, workers=arguments.workers or os.cpu_count() or 1)
    if arguments.scheduler:
        runner = partial(workers.run_on_dask, address=arguments.scheduler)
    analysed, summary = running.run_batch(found, arguments.output, keywords, arguments.device_level, runner)
    if arguments.format == "table":
        print(batch_text(summary, analysed, tables.SLOWEST, arguments.top))
    else:
        lists = {name: summary["dumps"][name].map(list, na_action="ignore") for name in ("warnings", "notes")}
        print(export(summary["dumps"].assign(**lists), arguments.format))
    return options.INCONCLUSIVE if summary["dumps"]["error"].notna().all() else options.OK
