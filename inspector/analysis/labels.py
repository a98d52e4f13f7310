"""Says what each timed item is: its operator and its place in the model, and for a backend's event, its meaning."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from inspector.backends.base import Backend, Meaning
from inspector.backends.registry import backend_for
from inspector.exceptions import warn
from inspector.formats.graph import Graph, Node, Origin
from inspector.formats.runs import KERNEL_CALL, split_module
from inspector.mapping.inside import nodes_inside, unmapped_ids
from inspector.mapping.links import CPU, Link, kernel_op, merged_links
from inspector.mapping.methods import Identity


def label_items(items: pd.DataFrame, identities: list[Identity]) -> pd.DataFrame:
    """Adds the labels. `own_unit` is set where an event is known not to be on the host's clock."""
    plans = [identity.plan for identity in identities]
    compiled = identities[0].compiled
    listed = dict(enumerate(step.name for step in compiled.instructions)) if compiled else {}
    links, plan = merged_links(plans), next(filter(None, plans), None)
    graph = plan.graph if plan else None
    names = items[items["kind"] == "backend"].groupby("instruction")["name"].agg(list).to_dict()
    backends: dict[int, Backend] = {}
    tied: dict[int, tuple[dict[str, tuple[Node, ...]], bool]] = {}
    for instruction in items["instruction"][items["kind"].isin(["delegate", "backend"])].unique():
        link, inside = links.get(instruction), names.get(instruction, [])
        backends[instruction] = backend_for(link.backend if link else listed.get(instruction), inside)
        if plan and link and instruction in plan.method.delegates:
            delegate = plan.method.delegates[instruction]
            tied[instruction] = nodes_inside(delegate, link, inside)
            if extra := unmapped_ids(delegate, inside):
                warn(
                    f"{delegate.backend} wrote {extra:,} more ids in instruction {instruction} than the "
                    f"{len(delegate.identifiers):,} in the record's map, so its events may be tied to the wrong nodes"
                )
    rows = []
    for kind, name, instruction, metadata in items[["kind", "name", "instruction", "metadata"]].to_numpy().tolist():
        link, row = links.get(instruction), {"name": name, "inferred": False, "metadata": None}
        if kind == "kernel":
            kernel = listed.get(instruction) if name == KERNEL_CALL else name
            op = link.nodes[0].op if link and not link.main else kernel_op(kernel or "(primitive)")
            row |= _place(graph, link) | {"op": op, "backend": CPU, "inferred": bool(link and link.inferred)}
        elif kind == "module":
            row |= _of_module(name, metadata)
        elif kind == "delegate":
            backend = backends[instruction].name
            row |= _place(None, link) | {"op": f"{backend or 'delegate'} call", "backend": backend or None}
        elif kind == "backend":
            nodes, inferred = tied.get(instruction, ({}, False))
            meaning = _meaning(backends[instruction], name, metadata)
            row |= _place(graph, Link(nodes[name], ()) if name in nodes else None)
            row |= {"name": meaning.name, "op": meaning.op, "metadata": meaning.metadata, "own_unit": meaning.unit}
            row |= {"backend": backends[instruction].name or None, "inferred": inferred and name in nodes}
            row |= {"convert": backends[instruction].to_nanoseconds}
            # An untied event is known to be inside its delegate, but not which of the layers there it belongs to.
            row["within"] = row["within"] if name in nodes else (link.origin if link else Origin()).module
        rows.append(row)
    columns = ["name", "op", "module", "source", "backend", "node", "shape", "inferred", "metadata"]
    labels = pd.DataFrame(rows, columns=[*columns, "within", "own_unit", "convert"])
    items = items.assign(kind=items["kind"].replace("module", "kernel"))
    return pd.concat([items.drop(columns=["name", "metadata"]), labels], axis=1)


def _of_module(name: str, metadata: bytes | None) -> dict[str, Any]:
    op, module = split_module(name)
    labels = {"op": op, "module": module, "within": module}
    with suppress(ValueError, AttributeError, RecursionError):  # the metadata is optional
        labels |= {key: str(text) for key, text in json.loads(metadata or b"").items() if key in ("source", "backend")}
    return labels


def _place(graph: Graph | None, link: Link | None) -> dict[str, Any]:
    origin = link.origin if link else Origin()
    place: dict[str, Any] = {"module": origin.module, "within": origin.module, "source": origin.source}
    if graph and link and link.nodes:
        spec = graph.specs.get(link.nodes[-1].outputs[0])
        place |= {"node": link.nodes[-1].name, "shape": spec and str(spec)}
    return place


def _meaning(backend: Backend, name: str, metadata: bytes | None) -> Meaning:
    meaning = backend.explain(name, metadata)
    if backend.parse_metadata and metadata is not None:
        meaning = replace(meaning, metadata=backend.parse_metadata(metadata))
    return replace(meaning, unit="ns") if backend.to_nanoseconds and meaning.unit not in ("bytes", "count") else meaning
