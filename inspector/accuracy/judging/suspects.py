"""Which layers a wrong output may be blamed on."""

from dataclasses import dataclass, replace

from inspector.ir.finding import Place
from inspector.ir.graph import MOST_LAYERS, Node, Origin, common_module, layers, main_layer
from inspector.ir.trace import DELEGATE, Observation


@dataclass(frozen=True)
class Suspects:
    modules: list[str]  # in which the fault may lie
    place: Place
    is_narrowed: bool  # the place is one layer, and not a whole delegate


def suspects_of(observation: Observation, ran: list[Node]) -> Suspects:
    """`ran` has the nodes that made the output. A delegate's fault is put at a layer only if it can be in no other."""
    own = set(observation.all_nodes)
    # The views that lead up to an instruction are not its work.
    nodes = layers([node for node in ran if node in own or not node.info.is_exact])
    modules = list(dict.fromkeys(node.origin.module for node in nodes if node.origin.module is not None))
    place = Place.observed(observation)
    if observation.kind != DELEGATE:
        return Suspects(modules, place, is_narrowed=True)
    main = main_layer(nodes) if len(modules) <= MOST_LAYERS else None
    if main:
        return Suspects(modules, replace(place, op=main.op, origin=main.origin), is_narrowed=True)
    whole = replace(place, op=f"{observation.backend} delegate", origin=Origin(common_module(modules)))
    return Suspects(modules, whole, is_narrowed=False)
