"""The graphs that a method had on its way through lowering, and where two of them part."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any

import torch

from inspector.exceptions import InspectorError
from inspector.ir.graph import HALF_TYPES, Graph, Node, Ref, Values
from inspector.ir.recording import StoredModel
from inspector.numerics.metrics import relative_error
from inspector.replay.in_place import replay_in_place


@dataclass(frozen=True)
class Form:
    """One of a method's graphs, with what it starts from."""

    name: str
    graph: Graph
    start: Values
    changing: frozenset[str] = frozenset()  # the inputs and buffers, of which each replay gets copies

    @cached_property
    def outputs(self) -> dict[int, str]:
        """By position from the end, since only later graphs return the inputs that they write to."""
        results = enumerate(self.graph.results, -len(self.graph.results))
        return {position: result.name for position, result in results if isinstance(result, Ref)}

    @property
    def results(self) -> dict[int | str | None, str]:
        """The outputs, and by their keys the values that the buffers have after a run."""
        buffers = (given for given in self.graph.placeholders if given.kind == "weight")
        after = [(given.key, self.graph.state.get(given.name, given.name)) for given in buffers]
        return dict([*self.outputs.items(), *after])

    def replay(self, keep_all: bool = False) -> Values:
        return replay_in_place(self.graph, self.start, self.changing, keep_all)


def earlier_form(name: str, model: StoredModel, last: Form) -> Form | str | None:
    """None if it is meant to differ: it was quantized or cast on the way, or takes other inputs."""
    try:
        graph = model.graph()
        is_cast = not last.graph.dtypes.isdisjoint(HALF_TYPES) and graph.dtypes.isdisjoint(HALF_TYPES)
        taken = [[dtype_of(one, given) for given in one.inputs] for one in (graph, last.graph)]
        if is_cast or graph.is_quantized != last.graph.is_quantized or taken[0] != taken[1]:
            return None
        weights = model.weights()
    except InspectorError as error:
        return f"{name} cannot be read ({str(error).partition('; ')[0]})"
    buffers = {given.key: last.start[given.name] for given in last.graph.placeholders if given.name in last.graph.state}
    changing = {given.name: buffers[given.key] for given in graph.placeholders if given.key in buffers}
    changing |= {theirs: last.start[ours] for ours, theirs in zip(last.graph.inputs, graph.inputs, strict=True)}
    return Form(name, graph, weights | changing, frozenset(changing))


def paired_results(later: Form, earlier: Form) -> list[tuple[str, str]]:
    """The later graph's outputs and changing buffers, each with the earlier one's value for it, if of the same type."""
    theirs, graph = earlier.results, later.graph
    pairs = [
        (name, theirs[label]) for label, name in later.results.items() if label in theirs and name in graph.returned
    ]
    return [(ours, other) for ours, other in pairs if dtype_of(graph, ours) == dtype_of(earlier.graph, other) != ""]


def dtype_of(graph: Graph, name: str) -> str:
    return graph.specs[name].dtype if name in graph.specs else ""


def first_parting(earlier: Form, later: Form, result: str, noise: float) -> tuple[Node | None, list[Node], str]:
    """The earlier graph's node from which a result differs by more than `noise`; what it became, also in words.

    The search goes back from the result through the values that differ. A sound pass may change others, as by folding.
    """
    theirs, ours = earlier.replay(keep_all=True), later.replay(keep_all=True)
    descendants: dict[str, list[Node]] = {}
    for descendant in later.graph.walk():
        descendants.setdefault(descendant.ancestor, []).append(descendant)

    def differs(name: str) -> bool | None:
        """None if the later graph has no such value."""
        node = earlier.graph.producers.get(name)
        made = [ours.get(name) for one in descendants.get(node.ancestor, ()) for name in one.outputs] if node else []
        errors = [_error_in_any_layout(value, theirs.get(name)) for value in made]
        known = [error for error in errors if error is not None]
        return min(known) > noise if known else None if node else False

    def differing_source(node: Node) -> str | None:
        pending, seen = list(node.inputs), set()
        while pending:
            if (name := pending.pop(0)) not in seen and (found := differs(name)) is not False:
                if found:
                    return name
                pending += earlier.graph.producers[name].inputs
            seen.add(name)
        return None

    name = result
    while name in earlier.graph.producers and (source := differing_source(earlier.graph.producers[name])):
        name = source
    node = earlier.graph.producers.get(name) or next(iter(earlier.graph.consumers.get(name, ())), None)
    became = descendants.get(node.ancestor, []) if node else []
    return node, became, _operators(became, later, ours)


def _operators(nodes: list[Node], form: Form, values: Values) -> str:
    """The last few operators, each with its value if that is one number."""

    def text(node: Node) -> str:
        value = values.get(next(iter(node.outputs), ""))
        is_number = torch.is_tensor(value) and value.numel() == 1 and node.outputs[0] in form.graph.constants
        return f"{node.family}, which gives {value.item()}" if is_number and value is not None else node.family

    return "; ".join(map(text, nodes[-3:]))


def _error_in_any_layout(actual: Any, expected: Any) -> float | None:
    """A pass may keep a value in another shape. None if it cannot be the same value."""
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)) or actual.numel() != expected.numel():
        return None
    forms = [actual.reshape(expected.shape)]
    if actual.shape != expected.shape and actual.ndim <= 5:
        forms += [actual.permute(order) for order in permutations(range(actual.ndim))]
    return min(relative_error(form, expected) for form in forms if form.shape == expected.shape)
