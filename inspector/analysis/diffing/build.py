"""One side of a diff, and the parts that it can be lined up by."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from inspector.analysis.profile import timed_methods
from inspector.analysis.timings import Timings
from inspector.analysis.units import Clock
from inspector.formats.events import Events, Logged
from inspector.formats.graph import Graph, enclosing
from inspector.formats.runs import MODULE_CALL, Run
from inspector.mapping.links import CPU, merged_links
from inspector.mapping.methods import CONSTANT, Identity

if TYPE_CHECKING:
    from inspector.analysis.evidence import Evidence

Level = Literal["node", "module", "instruction"]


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
class Build:
    events: Events
    runs: list[Run]
    identities: list[Identity]
    clock: Clock
    inputs: Any
    has_buffer: bool
    inflate: Callable[[Logged], Any]
    evidence: Callable[[int], Evidence]

    @cached_property
    def methods(self) -> dict[str | None, MethodRuns]:
        names = dict.fromkeys(identity.method for identity in self.identities if identity.method != CONSTANT)
        return {
            name: MethodRuns(self, name, [run for run in self.runs if self.identities[run.number].method == name])
            for name in names
        }


@dataclass(frozen=True, eq=False)
class MethodRuns:
    build: Build
    name: str | None
    runs: list[Run]

    @cached_property
    def graph(self) -> Graph | None:
        return next((plan.graph for run in self.runs if (plan := self.build.identities[run.number].plan)), None)

    @cached_property
    def names_modules(self) -> bool:
        events = self.build.events
        return bool(events.named(events.spans.name[self.runs[0].spans], MODULE_CALL).any())

    @cached_property
    def timings(self) -> Timings | None:
        return next((found for _, _, found in timed_methods(self.build.events, self.runs, self.build.identities)), None)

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
        links = merged_links(self.build.identities[run.number].plan for run in self.runs)
        backends = {node: link.backend or CPU for link in links.values() for node in link.nodes}
        return [
            Part(
                *(node.name, node.op, node.origin.module, node.origin.source, backends.get(node), node.handle),
                kind=re.sub(r"_\d+$", "", node.ancestor),
                likeness=(node.origin.code, graph.specs.get(node.outputs[0])),
            )
            for node in graph.walk()
            if node.outputs and not node.implicit
        ]


def shared_level(first: MethodRuns, second: MethodRuns) -> Level:
    if first.graph and second.graph:
        return "node"
    return "module" if all(side.graph or side.names_modules for side in (first, second)) else "instruction"


def _modules(nodes: list[Part]) -> list[Part]:
    backends: dict[str, set[str]] = {}
    for node in nodes:
        for module in reversed(enclosing(node.module or "")):
            backends.setdefault(module, set()).update(filter(None, [node.backend]))
    return [Part(module, None, module, backend=", ".join(sorted(used)) or None) for module, used in backends.items()]
