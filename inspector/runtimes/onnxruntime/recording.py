"""A profile as a Recording. Each node that ran is an instruction."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from inspector.io.extras import optional_module
from inspector.io.source import Source
from inspector.ir.graph import Graph, Node, common_module, main_layer
from inspector.ir.recording import FROM_CPU, ITEM_COLUMNS, TO_CPU, Recording, Run, Spans, Timings
from inspector.ir.units import Clock
from inspector.ir.words import ONNX_WORDS
from inspector.runtimes.executorch.listings import node_row, node_table
from inspector.runtimes.onnxruntime.events import read_events

if TYPE_CHECKING:
    from inspector.runtimes.onnxruntime.fusions import Tie

_KEYS = ["name", "op", "provider"]
_BORDERS = {"MemcpyFromHost": FROM_CPU, "MemcpyToHost": TO_CPU}


class ProfileRecording(Recording):
    lacking = "has only times; for values, give the model to inspector.locate or inspector.capture"
    how_to_log = "give the model to inspector.locate or inspector.capture"
    words = ONNX_WORDS

    def __init__(self, source: Source, record: Source | None, optimized: Source | None) -> None:
        """`record` is the model, and `optimized` what the session wrote to its optimized_model_filepath."""
        files = {"dump": source, "record": record, "program": optimized}
        super().__init__({role: file.name if file else None for role, file in files.items()}, Clock("us"))
        self._events, self.expects_graph = read_events(source), record is not None
        nodes = self._events.nodes
        self._nodes = nodes.assign(item=nodes.groupby(_KEYS, sort=False, dropna=False).ngroup())
        self._ran = self._nodes.drop_duplicates("item", ignore_index=True)
        self._graph: Graph | None = None
        self._ties: dict[str, Tie] = {}
        self.doubt(*self._events.doubts)
        if record is not None:
            self._tie_to(record, optimized)

    def _tie_to(self, record: Source, optimized: Source | None) -> None:
        optional_module("onnx", "onnxruntime")
        from inspector.runtimes.onnxruntime.fusions import tie_nodes

        tied = tie_nodes(self._ran, record, optimized)
        if tied is None:
            self.doubt(f"{record.name}: does not fit {self.name}, so it is taken for another model, and not used")
            return
        self._graph, self._ties = tied
        count = self._ran["name"].nunique()
        if untied := count - len(self._ties):
            self.doubt(
                f"{self.name}: {untied:,} of its {count:,} nodes cannot be tied to the model's, and have no module; "
                "set optimized_model_filepath in the session's options, and give that file as the program"
            )

    @cached_property
    def runs(self) -> list[Run]:
        counts, backends = self._nodes["run"].value_counts(), {node: place[1] for node, place in self._places.items()}
        return [
            Run(
                number=number,
                method=None,
                complete=True,
                ticks=duration,
                load_ticks=math.nan if number else self._events.loading,
                instructions=int(counts.get(number, 0)),
                tensors=0,
                has_values=False,
                test_case=None,
                resets_state=False,
                times_modules=False,
                graph=self._graph,
                backends=backends,
                start=start,
            )
            for number, (start, duration) in enumerate(self._events.runs[["start", "duration"]].to_numpy().tolist())
        ]

    def timings(self, runs: list[Run]) -> Timings:
        nodes = self._nodes[self._nodes["run"].isin([run.number for run in runs])]
        item, used = pd.factorize(nodes["item"], sort=True)
        nodes = nodes.assign(item=item)
        samples = nodes.groupby(["item", "run"], as_index=False).agg(
            count=("own", "size"), total=("duration", "sum"), own=("own", "sum")
        )
        covered = samples.groupby("run")["own"].sum()
        rests = np.array([run.ticks - covered.get(run.number, 0) for run in runs])
        rests[rests < 0] = np.nan  # nodes ran side by side
        overhead = {"item": len(used), "run": [run.number for run in runs], "count": 1, "total": rests, "own": rests}
        items = pd.DataFrame([*(self._item(index) for index in used), _OVERHEAD], columns=list(_OVERHEAD))
        by_run = nodes.groupby("run").indices

        def spans(number: int) -> Spans:
            own, began = nodes.iloc[by_run.get(number, [])], self.runs[number].start
            start, duration = own["start"].to_numpy(copy=True), own["duration"].to_numpy(copy=True)
            return Spans(own["item"].to_numpy(), start, start - began, duration, np.ones(len(own), bool))

        samples = pd.concat([samples, pd.DataFrame(overhead)], ignore_index=True)
        return Timings(items.astype({"instruction": "Int64"}), samples, spans)

    def nodes(self) -> pd.DataFrame:
        graph = self._graph or self._refuse()
        return node_table([node_row(None, graph, node, self._places) for node in graph.walk()])

    @cached_property
    def _places(self) -> dict[Node, tuple[int, str]]:
        """The instruction and the provider of each of the model's nodes. One that is only inferred gives way."""
        ran = self._ran[["item", "name", "provider"]].to_numpy().tolist()
        tied = [(self._ties[name], item, provider) for item, name, provider in ran if name in self._ties]
        tied.sort(key=lambda entry: not entry[0].is_inferred)
        return {node: (item, provider) for tie, item, provider in tied for node in tie.nodes}

    def _item(self, index: int) -> dict[str, Any]:
        ran = self._ran.iloc[index]
        item = _OVERHEAD | {"instruction": index, "kind": "kernel", "backend": ran["provider"]}
        item |= {key: ran[key] for key in ("name", "op", "shape")}
        item["border"] = _BORDERS.get(ran["op"])
        if tie := self._ties.get(ran["name"]):
            main = main_layer(tie.nodes)
            modules = [node.origin.module for node in tie.nodes if node.origin.module is not None]
            module, node = main.origin.module if main else common_module(modules), main or tie.nodes[-1]
            item |= {"module": module, "within": module, "source": node.origin.source, "node": node.name}
            item |= {"written": node.op, "call": node.name, "only_moves": node.info.only_moves}
            item |= {
                "inferred": tie.is_inferred,
                "metadata": [one.name for one in tie.nodes] if tie.nodes[1:] else None,
            }
        return item


_OVERHEAD: dict[str, Any] = dict.fromkeys(ITEM_COLUMNS) | {"name": "framework overhead", "kind": "framework"}
_OVERHEAD |= {"counted": True, "inferred": False, "foldable": False, "only_moves": False}
