"""Pairs a dump that `capture` made on a target. Each instruction is one result, with the nodes that lead up to it."""

from dataclasses import replace

from inspector.ir.graph import Graph, Ref, main_layer
from inspector.runtimes.executorch.etrecord.record import Manifest, Method
from inspector.runtimes.executorch.pairing.links import InstructionMap, Link


def captured_pairing(method: Method, graph: Graph, manifest: Manifest) -> InstructionMap | None:
    """None if the manifest does not fit the graph."""
    count = manifest.outputs + manifest.taps
    results = [graph.results[at] for at in manifest.logged if -len(graph.results) <= at < 0]
    names = [result.name for result in results if isinstance(result, Ref) and result.name in graph.producers]
    if len(names) < len(manifest.logged) or count > len(graph.results):
        return None
    graph = replace(graph, results=graph.results[len(graph.results) - count :][: manifest.outputs])
    known = {*names, *graph.shared_quantizers(names).values()}
    links = {}
    for instruction, name in enumerate(names):
        own = graph.shared_quantizers([name]).values()
        nodes = tuple(graph.upstream([name], stop=known - set(own)))
        links[instruction] = Link(nodes, (name,), backend=manifest.backend, main=main_layer(nodes), exact=True)
    return InstructionMap(method, graph, links)
