"""`python -m inspector.compat`, with the flags of ExecuTorch's inspector_cli."""

import argparse
from collections.abc import Sequence

from inspector.cli.main import guarded
from inspector.cli.options import OK
from inspector.compat.events import TimeScale
from inspector.compat.inspector import Inspector
from inspector.compat.results import compare_results
from inspector.exceptions import InspectorError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m inspector.compat", description="Print a dump's events as a table.")
    scales = [scale.value for scale in TimeScale]
    parser.add_argument("--etdump_path", required=True, help="the dump")
    parser.add_argument("--source_time_scale", choices=scales, default="ns", help="what the clock counts")
    parser.add_argument("--target_time_scale", choices=scales, default="ms", help="what to report in")
    parser.add_argument("--etrecord_path", help="the ETRecord")
    parser.add_argument("--debug_buffer_path", help="the debug buffer")
    parser.add_argument("--tsv_path", help="also write the table here")
    parser.add_argument("--compare_results", action="store_true", help="plot the outputs against the bundled ones")
    return guarded(lambda: _run(parser.parse_args(argv)))


def _run(arguments: argparse.Namespace) -> int:
    scales = TimeScale(arguments.source_time_scale), TimeScale(arguments.target_time_scale)
    if scales.count(TimeScale.CYCLES) == 1:
        raise InspectorError("cycles cannot be converted to or from time; give cycles for both time scales")
    opened = Inspector(arguments.etdump_path, None, arguments.etrecord_path, *scales, arguments.debug_buffer_path)
    opened.print_data_tabular()
    if arguments.tsv_path:
        opened.save_data_to_tsv(arguments.tsv_path)
    for block in (block for block in opened.event_blocks if arguments.compare_results and block.name == "Execute"):
        if not (block.reference_output and block.run_output and arguments.debug_buffer_path):
            raise InspectorError("there is nothing to compare; give the debug buffer, and a bundled program's record")
        try:
            compare_results(block.reference_output, block.run_output, plot=True)
        except ValueError as error:
            raise InspectorError(f"{arguments.etrecord_path}: {error}") from None
    return OK
