"""`Inspector`, with the names that scripts import from `executorch.devtools.inspector` beside it."""

import io
import os
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import pandas as pd
from tabulate import tabulate

from inspector.compat.blocks import Settings, TimeConverter, event_blocks
from inspector.compat.events import Event, EventBlock, MetadataParser, PerfData, TimeScale
from inspector.compat.numerical_comparator import L1Comparator, MSEComparator, NumericalComparatorBase, SNRComparator
from inspector.compat.results import compare_results
from inspector.exceptions import InspectorError, warn
from inspector.io.source import Location
from inspector.io.writing import write_whole
from inspector.render.exports import spreadsheet_text
from inspector.render.text import printable
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL, KERNEL_CALL
from inspector.runtimes.executorch.recording import ETDumpRecording
from inspector.runtimes.loading import open_recording

__all__ = ["Event", "EventBlock", "Inspector", "PerfData", "TimeScale", "compare_results"]

_COMPILED_GRAPH = "edge_dialect_graph_module"
_NOT_PRINTED = ["raw", "delegate_debug_identifier", "stack_traces", "module_hierarchy", "debug_data"]
_DISTANCES = {"MSE": MSEComparator, "L1": L1Comparator, "SNR": SNRComparator}


class Inspector:
    """A dump as ExecuTorch's Inspector presents it. New code is better served by `inspector.load`."""

    def __init__(
        self,
        etdump_path: Location | None = None,
        etdump_data: bytes | None = None,
        etrecord: Any = None,
        source_time_scale: TimeScale = TimeScale.NS,
        target_time_scale: TimeScale = TimeScale.MS,
        debug_buffer_path: Location | None = None,
        delegate_metadata_parser: MetadataParser | None = None,
        delegate_time_scale_converter: TimeConverter | None = None,
        enable_module_hierarchy: bool = False,
        reference_graph_name: str = _COMPILED_GRAPH,
    ) -> None:
        # ExecuTorch's TimeScale is another class with the same values.
        source, target = (TimeScale(getattr(scale, "value", scale)) for scale in (source_time_scale, target_time_scale))
        if [source, target].count(TimeScale.CYCLES) == 1:
            raise RuntimeError("cycles cannot be converted to or from time; give TimeScale.CYCLES for both scales")
        given = [item for item in (etdump_path, etdump_data) if item is not None]
        if len(given) != 1:
            raise ValueError("give either etdump_path or etdump_data")
        self._etrecord = etrecord
        files = {"record": _stored(etrecord), "buffer": debug_buffer_path}
        recording = open_recording(given[0], files, tick_unit=source.value)
        if not isinstance(recording, ETDumpRecording):
            raise InspectorError(f"{recording.name}: {recording.lacking}")
        self._recording, record, graph = recording, recording.record, None
        if record and reference_graph_name != _COMPILED_GRAPH:
            graph = record.program_graph(record.program_named(reference_graph_name, None))
        settings = Settings(source, target, delegate_metadata_parser, delegate_time_scale_converter, graph)
        self.event_blocks = event_blocks(recording, settings)

    def to_dataframe(self, include_units: bool = True, include_delegate_debug_data: bool = False) -> pd.DataFrame:
        blocks = self.event_blocks or [EventBlock("")]
        return pd.concat(
            [block.to_dataframe(include_units, include_delegate_debug_data) for block in blocks], ignore_index=True
        )

    def print_data_tabular(
        self, file: IO[str] | None = None, include_units: bool = True, include_delegate_debug_data: bool = False
    ) -> None:
        table = self._summary(include_units, include_delegate_debug_data)
        if file in (None, sys.stdout) and "ipykernel" in sys.modules:
            import_module("IPython.display").display(table)
        else:
            cells = table.map(lambda cell: printable(cell) if isinstance(cell, str) else cell).rename(columns=printable)
            print(tabulate(cells, headers="keys", tablefmt="fancy_grid"), file=file)

    def save_data_to_tsv(
        self,
        file: IO[str] | str | os.PathLike[str],
        include_units: bool = True,
        include_delegate_debug_data: bool = False,
    ) -> None:
        table = self._summary(include_units, include_delegate_debug_data)
        cells = table.map(lambda cell: spreadsheet_text(cell) if isinstance(cell, str) else cell)
        text = cells.rename(columns=spreadsheet_text).to_csv(sep="\t", lineterminator="\n")
        if isinstance(file, str | os.PathLike):
            write_whole(Path(file), text.encode(), spare=self._recording.files.values())
        else:
            file.write(text)

    def find_total_for_module(self, module_name: str) -> float:
        """The mean time of the events that have `module_name` in a key of their module hierarchy."""
        pattern = re.compile(re.escape(module_name) + (r"(?!\d)" if module_name[-1:].isdigit() else ""))
        total = 0.0
        for block in self.event_blocks:
            detailed = {event._instruction_id for event in block.events if event.is_delegated_op and event.op_types}
            for event in block.events:
                encloses = event.name == KERNEL_CALL or (
                    event.name == DELEGATE_CALL and event._instruction_id in detailed
                )
                keys = (key for stack in event.module_hierarchy.values() for key in stack or ())
                if event.perf_data and not encloses and any(map(pattern.search, keys)):
                    total += event.perf_data.avg
        return total

    def get_exported_program(self, graph: str | None = None) -> Any:
        """For trusted files only: an installed ExecuTorch opens the record, and that can run code from it."""
        if self._etrecord is None:
            warn("there is no program without a record; give etrecord=")
            return None
        if not hasattr(self._etrecord, "save"):
            try:
                devtools = import_module("executorch.devtools")
            except ImportError:
                raise InspectorError("get_exported_program needs ExecuTorch; pip install executorch") from None
            self._etrecord = devtools.parse_etrecord(os.fspath(self._etrecord))
        return self._etrecord.edge_dialect_program if graph is None else (self._etrecord.graph_map or {}).get(graph)

    def calculate_numeric_gap(
        self,
        distance: str | NumericalComparatorBase,
        disable_debug_handle_valdiation: bool = False,
        reference_graph: str | None = None,
    ) -> pd.DataFrame:
        """Each operator's output against the reference, by "MSE", "L1", "SNR" or a comparator."""
        from inspector.compat.gaps import gap_pairs

        if isinstance(distance, str) and distance.strip().upper() not in _DISTANCES:
            raise ValueError(
                f"{distance!r} is not a distance; choose from {', '.join(_DISTANCES)}, or give a comparator"
            )
        comparator = _DISTANCES[distance.strip().upper()]() if isinstance(distance, str) else distance  # type: ignore[abstract]
        comparator.inspector = comparator.inspector or self
        pairs = gap_pairs(self._recording, reference_graph)
        table = comparator.compare(pairs.mapping, pairs.aot_names, pairs.runtime_names)
        traces = [{name: pairs.stack_traces.get(name) for name in names} for names in table.get("aot_ops", ())]
        return table.assign(stacktraces=pd.Series(traces, table.index, object)) if "aot_ops" in table else table

    def _summary(self, include_units: bool, include_delegate_debug_data: bool) -> pd.DataFrame:
        table = self.to_dataframe(include_units, include_delegate_debug_data).drop(columns=_NOT_PRINTED)
        return table[table["event_name"] != KERNEL_CALL].reset_index(drop=True)


def _stored(etrecord: Any) -> Location | None:
    if etrecord is None or isinstance(etrecord, str | os.PathLike):
        return etrecord
    if not hasattr(etrecord, "save"):
        raise TypeError(f"etrecord is a {type(etrecord).__name__}; give a path or an ETRecord")
    etrecord.save(file := io.BytesIO())
    return file.getvalue()
