"""Checks a run in which nothing else is wrong against the outputs that were stored for its inputs."""

from collections.abc import Callable
from typing import Any

import torch

from inspector.accuracy.judging.masks import unmasked_error
from inspector.accuracy.stages.precision import most_rounding
from inspector.ir.finding import EXPORT, OUTPUT, Finding, Note, Place
from inspector.ir.graph import Origin, Ref, common_module
from inspector.ir.trace import Trace, loaded

# Stored outputs were computed elsewhere, in a way that no file tells, so they get a wide margin over our bounds.
_FLOOR, _MARGIN = 1e-3, 4

_REMEDY = (
    "check that the stored outputs are of these weights and inputs, from a model in eval mode. If they are, "
    "torch.export changed the model: compare exported.module() with it"
)


def stored_outputs_finding(
    trace: Trace, case: int, stored: list[Any], widest_bound: float, replayed: Callable[[], list[Any]]
) -> Finding | Note | None:
    """Finds an output that is far from the stored one. For a quantized model that is expected, and only a note.

    The graph's own outputs, which `replayed` gives, must differ too: else it is only the device's rounding.
    """
    allowed = max(_FLOOR, _MARGIN * widest_bound)
    # Mutated inputs come first among a run's outputs, so positions count from the end.
    count = min(len(trace.outputs), len(stored), len(trace.graph.results))
    for position in range(-1, -count - 1, -1):
        actual, expected = loaded(trace.outputs[position]), stored[position]
        if not _are_comparable(actual, expected):
            continue
        error = unmasked_error(actual, expected)
        if error <= allowed or unmasked_error(replayed()[position], expected) <= allowed:
            continue
        fact = f"an output is off by {error:.3g} from that of stored test case {case}"
        if trace.graph.is_quantized:
            return f"In run {trace.run}, {fact}. The model is quantized, which may explain that."
        result = trace.graph.results[position]
        node = trace.graph.producers.get(result.name) if isinstance(result, Ref) else None
        evidence = f"{fact}, although the device computes what the graph says"
        return Finding(EXPORT, Place.of(node, trace.observations), "stored outputs", evidence, _REMEDY)
    return None


def unreplayed_finding(trace: Trace, expected: list[Any], operators: set[str]) -> Finding | None:
    """For our own run, in which some operators have no reference. The user's model has run them all the same."""
    error = max(map(unmasked_error, map(loaded, trace.outputs), expected), default=0.0)
    if error <= most_rounding(trace.graph.dtypes) or trace.graph.is_quantized:
        return None
    nodes = [node for node in trace.graph.nodes if node.op in operators]
    module = common_module([node.origin.module or "" for node in nodes])
    place = Place.of(nodes[0], trace.observations) if len(nodes) == 1 else Place(origin=Origin(module))
    evidence = (
        f"an output is off by {error:.3g} from the model's. All that could be judged is sound, which leaves "
        f"{', '.join(sorted(operators))}"
    )
    remedy = "to be sure, give that a reference with inspector.extend.register_operator"
    return Finding(OUTPUT, place, "wrong values", evidence, remedy)


def _are_comparable(actual: Any, expected: Any) -> bool:
    return torch.is_tensor(actual) and torch.is_tensor(expected) and actual.dtype.is_signed == expected.dtype.is_signed
