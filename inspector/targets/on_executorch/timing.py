"""Labels the times that the runtime took: with their layers, and with why a partitioner left each on the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import accumulate
from typing import Any
from unittest.mock import patch

from inspector.exceptions import InspectorError, warn
from inspector.io.source import Source
from inspector.ir.graph import Node
from inspector.ir.units import Clock
from inspector.runtimes.captures.operator_times import OperatorTimes
from inspector.runtimes.executorch.etdump.reader import read_dump, read_dumps
from inspector.runtimes.executorch.etdump.runs import find_runs
from inspector.runtimes.executorch.etrecord.record import Record
from inspector.runtimes.executorch.program.reader import Program
from inspector.runtimes.executorch.recording import Companions, ETDumpRecording
from inspector.targets.on_executorch.lowering import PROGRAM_FILE, RECORD_FILE, Lowered


class Refusals:
    def __init__(self, partitioners: Sequence[Any]) -> None:
        self._partitioners = partitioners
        self._given: dict[str, dict[str, None]] = {}  # the reasons, by the node's name

    @contextmanager
    def listening(self) -> Iterator[None]:
        """They tell a `WhyNoPartition`, which only logs it, or a `WhyNoPartitionReporter`."""
        utils = import_module("executorch.exir.backend.utils")
        with ExitStack() as patches:
            for holder, name in ((utils.WhyNoPartition, "__call__"), (utils.WhyNoPartitionReporter, "report_reject")):
                patches.enter_context(patch.object(holder, name, self._noting(getattr(holder, name))))
            yield

    def _noting(self, tell: Any) -> Any:
        def noting(listener: Any, node: Any, reason: str) -> Any:
            if hasattr(node.target, "_op") and "debug_handle" in node.meta:  # it is of the graph that is partitioned
                self._given.setdefault(node.name, {})[reason] = None
            return tell(listener, node, reason)

        return noting

    def reason(self, node: Node) -> str | None:
        """None if it is not known."""
        if node.name in self._given:
            return "; ".join(self._given[node.name])
        rules: list[Any] = [getattr(one, "target_partitioner_configs", None) for one in self._partitioners]
        if not rules or None in rules:
            return None
        overload, known = node.op.partition(".")[2], {name for own in rules for name in own}
        if overload in known:
            return None
        has_other_overload = any(name.startswith(f"{node.family}.") for name in known)
        return f"the partitioner has no rule for {overload if has_other_overload else 'this operator'}"


def operator_times(lowered: Lowered, dumps: list[Source], refusals: Refusals, only_last: bool) -> OperatorTimes | None:
    """Of all runs in the dumps, or of each one's last. The capture is whole without them, so trouble is a warning."""
    folder = lowered.folder
    try:
        record = Record(folder.source(RECORD_FILE)) if (folder.path / RECORD_FILE).exists() else None
        companions = Companions(record, Program(folder.source(PROGRAM_FILE)))
        events = read_dumps("the target's dump", [(dump, 0) for dump in dumps])
        recording = ETDumpRecording(events, companions, None, Clock("ns"))
        runs = recording.runs
        if only_last and runs:
            runs = [runs[end - 1] for end in accumulate(len(find_runs(read_dump(dump))) for dump in dumps)]
    except InspectorError as error:
        warn(f"{error}. The capture has no times of operators")
        return None
    if not runs or any(run.is_slowed_by_logging or not run.complete for run in runs):
        return None
    if record is None:
        warn("the profile has no modules or lines; have your lowering pass generate_etrecord=True")
    times, nodes = OperatorTimes.of(recording, runs), runs[0].graph.by_name if runs[0].graph else {}
    on_cpu = times.items["node"].where(times.items["kind"] == "kernel")
    reasons = on_cpu.map({name: refusals.reason(nodes[name]) for name in on_cpu.dropna()})
    return replace(times, items=times.items.assign(reason=reasons))
