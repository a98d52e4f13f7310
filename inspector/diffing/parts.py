"""One side of a diff, and the parts that it can be lined up by."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from inspector.ir.graph import Graph, enclosing
from inspector.ir.recording import CONSTANT, Recording, Run, Timings, by_method

Level = Literal["node", "module", "instruction"]
FloatOutputs = Callable[[int], list[Any] | None]  # of a run; None if its float model is not wholly known


@dataclass(frozen=True)
class Build:
    recording: Recording
    float_outputs: FloatOutputs


@dataclass(frozen=True)
class Part:
    """A node, a module or an instruction, under its `name` in its own dump."""

    name: str
    op: str | None
    module: str | None = None
    source: str | None = None
    backend: str | None = None
    # Of a node: the debug handle that it shares, the model's operator behind that, and what tells it from its like.
    group: int | None = None
    kind: str | None = None
    likeness: object = None

    @property
    def labels(self) -> dict[str, str | None]:
        return {"node": self.name, "op": self.op, "module": self.module, "source": self.source}


@dataclass(frozen=True, eq=False)
class MethodRuns:
    recording: Recording
    name: str | None
    runs: list[Run]
    float_outputs: FloatOutputs

    @cached_property
    def graph(self) -> Graph | None:
        return next((run.graph for run in self.runs if run.graph), None)

    @cached_property
    def timings(self) -> Timings | None:
        finished = [run for run in self.runs if run.complete]
        timings = self.recording.timings(finished or self.runs)
        return timings if len(timings.items) else None

    def parts(self, level: Level) -> list[Part]:
        if self.graph and level != "instruction":
            return self._nodes(self.graph) if level == "node" else _modules(self._nodes(self.graph))
        items = self.timings.items if self.timings else pd.DataFrame({"kind": []})
        rows = items[items["kind"].isin(["kernel", "delegate"])].astype(object).to_dict("records")
        known: list[Any] = [{key: value for key, value in row.items() if isinstance(value, str | int)} for row in rows]
        if level == "module":
            modules = (row for row in known if "module" in row)
            return [
                Part(row["module"], row["op"], row["module"], row.get("source"), row.get("backend")) for row in modules
            ]
        return [Part(str(row["instruction"]), row["name"], backend=row.get("backend")) for row in known]

    def _nodes(self, graph: Graph) -> list[Part]:
        distinct = {id(run.backends): run.backends for run in self.runs}  # runs that are alike share theirs
        backends = {node: backend for placed in distinct.values() for node, backend in placed.items()}
        return [
            Part(
                *(node.name, node.op, node.origin.module, node.origin.source, backends.get(node), node.handle),
                kind=re.sub(r"_\d+$", "", node.ancestor),
                likeness=(node.origin.code, graph.specs.get(node.outputs[0])),
            )
            for node in graph.walk()
            if node.outputs and not node.implicit
        ]


def methods_of(build: Build) -> dict[str | None, MethodRuns]:
    methods = by_method(build.recording.runs).items()
    return {
        name: MethodRuns(build.recording, name, runs, build.float_outputs) for name, runs in methods if name != CONSTANT
    }


def shared_level(first: MethodRuns, second: MethodRuns) -> Level:
    if first.graph and second.graph:
        return "node"
    return "module" if all(side.graph or side.runs[0].times_modules for side in (first, second)) else "instruction"


def _modules(nodes: list[Part]) -> list[Part]:
    backends: dict[str, set[str]] = {}
    for node in nodes:
        for module in reversed(enclosing(node.module or "")):
            backends.setdefault(module, set()).update(filter(None, [node.backend]))
    return [Part(module, None, module, backend=", ".join(sorted(used)) or None) for module, used in backends.items()]
