"""Which layers a wrong output may be blamed on."""

from dataclasses import dataclass, replace

from inspector.ir.finding import Place
from inspector.ir.graph import (
    MOST_LAYERS,
    Graph,
    Node,
    Origin,
    common_module,
    enclosing,
    layers,
    main_layer,
    outside_inputs,
)
from inspector.ir.trace import DELEGATE, Observation
from inspector.ir.words import words_of


@dataclass(frozen=True)
class Suspects:
    modules: list[str]  # in which the fault may lie
    place: Place
    is_narrowed: bool  # the place is one layer, and not a whole delegate


def suspects_of(graph: Graph, observation: Observation, ran: list[Node]) -> Suspects:
    """`ran` has the nodes that made the output. A delegate's fault is put at a layer only if it can be in no other."""
    own = set(observation.all_nodes)
    # The views that lead up to an instruction are not its work.
    nodes = layers([node for node in ran if node in own or not node.info.is_exact])
    modules = list(dict.fromkeys(node.origin.module for node in nodes if node.origin.module is not None))
    place = Place.observed(observation)
    is_own_flow = observation.node and observation.node.bodies and observation.node.info.is_layer
    if observation.kind != DELEGATE or (is_own_flow and len(observation.nodes) == 1):
        return Suspects(modules, place, is_narrowed=True)
    main = main_layer(nodes) if len(modules) <= MOST_LAYERS else None
    if main:
        modules += [owner for owner in _weight_owners(graph, main) if owner not in modules]
        name = main.name if main.info.is_layer else place.node
        return Suspects(modules, replace(place, node=name, op=main.op, origin=main.origin), is_narrowed=True)
    whole = replace(
        place, op=f"{observation.backend} {words_of(graph).delegate}", origin=Origin(common_module(modules))
    )
    return Suspects(modules, whole, is_narrowed=False)


def _weight_owners(graph: Graph, node: Node) -> list[str]:
    """The submodules whose weights a product reads without calling them, as attention does with its projection."""
    constants = [name for name in node.inputs if name in graph.constants] if node.info.is_product else []
    read = {*constants, *outside_inputs(graph.upstream(constants))}
    owners = (str(given.key).rpartition(".")[0] for given in graph.placeholders if given.name in read)
    return [owner for owner in dict.fromkeys(owners) if node.origin.module in enclosing(owner)[:-1]]
