"""Whether the device got the inputs that the caller meant, in a form that the export allows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from typing import Any

import torch

from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.stages.memory import overwritten_input
from inspector.ir.constraints import Violation, size_violation
from inspector.ir.finding import INPUT, Finding, Hypothesis, Place
from inspector.ir.graph import Graph, Values, outside_inputs
from inspector.ir.trace import Observation, Trace
from inspector.numerics.blocks import numeric
from inspector.numerics.layouts import channels_last_order, contiguous_order, dim_order, misread, order_name
from inspector.numerics.magnitudes import finite_norm
from inspector.numerics.metrics import measure

_FULL_SCALES = (255.0, 256.0, 32767.0, 32768.0)  # of pixels and of audio samples
_MOST_CHANNELS = 4  # of an image, each of which is normalised by itself
_MOST_SHUFFLED = 4  # of look-alike inputs, all of whose orders are tried
_UNEXPLAINED = 0.01  # the share of the difference that a reason may leave

_REMEDIES = {
    "layout": "pass the tensor in the export's dim order, or export with an example in the caller's. The runtime "
    "copies an input's bytes as they are",
    "strides": "call .contiguous() on the input before the call",
    "argument order": "pass the inputs in the order of the model's signature",
    "channel order": "convert the image between RGB and BGR before the call",
    "normalisation": "preprocess the input on the device as you do for the model",
    "size over bound": "export with a larger max in the input's Dim, or send less",
    "size constraint": "pad or crop the input to a size that the export allows, or export without the assumption",
    "wrong type or shape": "pass what the method takes, or export with an example like this call, or a dynamic shape",
    "unknown": "check how the application fills the input, and that the inputs file is of this very run",
}


@dataclass(frozen=True)
class _Mistake:
    """What the device would have had, if the caller made it."""

    cause: str
    description: str
    values: Values


def size_finding(trace: Trace) -> Finding | None:
    """Where an input is not known, the results that have its size show it."""
    graph = trace.graph
    known = {name: trace.given[name] for name in graph.inputs if name not in trace.assumed}
    shapes = {name: tuple(value.shape) for name, value in known.items() if name in graph.specs}
    if len(known) < len(graph.inputs):
        logged = (one for one in trace.observed.values() if graph.is_used(one.key[0]))
        shapes |= {one.key[0]: one.tensor.shape for one in logged if one.tensor}
    violation = size_violation(graph, shapes)
    return _finding(graph, trace.observations, violation) if violation else None


def refusal_finding(graph: Graph, violation: Violation) -> Finding:
    evidence = f"{violation.evidence}. The run never began, so the dump's own numbers of runs leave it out"
    return _finding(graph, [], Violation(violation.value, violation.cause, evidence))


def logged_input_finding(trace: Trace) -> Finding | None:
    """Holds the inputs that a delegate logged against those that the user gave."""
    for name, offered in trace.offered.items():
        if (actual := trace.given[name]) is not offered and not _is_close(actual, offered):
            mistake = _as_logged(trace, name, actual)
            if mistake.cause == "unknown" and (finding := overwritten_input(trace, name, actual)):
                return finding
            evidence = f"a delegate logged its arguments, and {mistake.description}"
            return _finding(trace.graph, trace.observations, Violation(name, mistake.cause, evidence))
    return None


def _as_logged(trace: Trace, name: str, actual: torch.Tensor) -> _Mistake:
    offered = trace.offered[name]
    if actual.shape != offered.shape:
        description = f"{name} has the shape {list(actual.shape)}, not {list(offered.shape)}"
        return _Mistake("unknown", description, {name: actual})
    for mistake in (*_rearrangements(trace, [name]), *_renormalised(name, offered, actual, lambda tensor: tensor)):
        if _distance(actual, mistake.values[name]) <= _UNEXPLAINED * _distance(actual, offered):
            return replace(mistake, values=mistake.values | {name: actual})
    description = f"{name} is off from the given one by {measure(actual, offered).rel_l2:.3g}, in no known way"
    return _Mistake("unknown", description, {name: actual})


def input_hypotheses(subgraph: Subgraph) -> Iterator[Hypothesis]:
    """For a wrong output that is made from the model's inputs."""
    trace, given = subgraph.trace, subgraph.given()
    read = outside_inputs(subgraph.nodes)
    names = [name for name in read if torch.is_tensor(trace.offered.get(name)) and name not in trace.assumed]
    names = [name for name in names if trace.given[name] is trace.offered[name]]
    logs = {
        name: one.arguments[name] for one in reversed(trace.observations) for name in names if name in one.arguments
    }
    for name, logged in logs.items():
        if not _is_close(actual := logged.read(), given[name]) and not overwritten_input(trace, name, actual):
            yield _hypothesis(trace, _as_logged(trace, name, actual), is_guess=False)
    for mistake in _guesses(subgraph, [name for name in names if name not in logs]):
        yield _hypothesis(trace, mistake, is_guess=True)


def _hypothesis(trace: Trace, mistake: _Mistake, is_guess: bool) -> Hypothesis:
    evidence = f"what reads the inputs is right only if {mistake.description}"
    violation = Violation(next(iter(mistake.values)), mistake.cause, evidence)
    return Hypothesis(_finding(trace.graph, trace.observations, violation), mistake.values, is_guess=is_guess)


def _guesses(subgraph: Subgraph, names: list[str]) -> Iterator[_Mistake]:
    """A scale alone is as well explained by the first layer's weights, unless it is a familiar one. So is a shift by
    its bias, unless the layer mixes what it reads, or has none."""
    given = subgraph.given()
    yield from _rearrangements(subgraph.trace, names)
    if subgraph.trace.is_own and not all(node.info.mixes_channels for node in subgraph.ran):
        return  # any other operator may read a size or a region from the input, and fill the memory if that is scaled
    is_mixing = any(node.info.mixes_channels for node in subgraph.ran)
    for name in (name for name in names if given[name].is_floating_point()):
        for factor in (*_FULL_SCALES, *(1 / scale for scale in _FULL_SCALES)):
            yield _Mistake("normalisation", _affine_text(name, [factor], [0]), {name: given[name] * factor})
        if is_mixing or all(node.info.is_exact for node in subgraph.ran):
            layer = partial(_output_for, subgraph, name)
            yield from _renormalised(name, given[name], subgraph.actual, layer, must_shift=True)


def _output_for(subgraph: Subgraph, name: str, tensor: torch.Tensor) -> Any:
    return subgraph.recompute(given=subgraph.given() | {name: tensor})


def _finding(graph: Graph, observations: list[Observation], violation: Violation) -> Finding:
    """Its place is the first layer that reads the input."""
    name = violation.value or next(iter(graph.inputs), "")
    node = graph.producers.get(name) or next(iter(graph.consumers.get(name, ())), None)
    while node and (node.implicit or node.info.quantizer_role) and (users := graph.users(node)):
        node = users[0]
    return Finding(INPUT, Place.of(node, observations), violation.cause, violation.evidence, _REMEDIES[violation.cause])


def _rearrangements(trace: Trace, names: list[str]) -> Iterator[_Mistake]:
    """The same values in other places."""
    offered = {name: value for name, value in trace.offered.items() if torch.is_tensor(value)}
    for name in names:
        tensor = offered[name]
        plain, last = contiguous_order(tensor.ndim), channels_last_order(tensor.ndim)
        read = trace.graph.specs[name].dim_order or plain
        forms = {dim_order(tensor): f"is {order_name(dim_order(tensor))}, as given"}
        forms.setdefault(plain, "was passed contiguous")
        forms.setdefault(last, "was passed with its channels last")
        forms.setdefault((*plain[:-2], *plain[:-3:-1]), "was passed with its last two dimensions transposed")
        forms.setdefault(tuple(map(last.index, plain)), "was passed with its last dimension second")
        if tensor.ndim == 3:
            forms.setdefault((1, 2, 0), "was passed with its first dimension last")
        for written, form in forms.items():
            if written != read and len(read) == tensor.ndim:
                description = f"{name} {form}, and the method read its bytes as {order_name(read)}"
                yield _Mistake("layout", description, {name: misread(tensor, written, read)})
        for dim in (1, 3) if tensor.ndim == 4 else ():
            if tensor.shape[dim] == 3:
                yield _Mistake("channel order", f"{name} has its three channels reversed", {name: tensor.flip(dim)})
    for name in names:
        alike = [other for other, value in offered.items() if _kind(value) == _kind(offered[name])]
        for other in (other for other in alike if other != name):
            yield _Mistake(
                "argument order", f"{name} and {other} are swapped", {name: offered[other], other: offered[name]}
            )
        for order in permutations(alike) if 2 < len(alike) <= _MOST_SHUFFLED else ():
            values = {place: offered[passed] for place, passed in zip(alike, order, strict=True)}
            yield _Mistake("argument order", f"{', '.join(alike)} were passed as {', '.join(order)}", values)


def _kind(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _renormalised(
    name: str,
    offered: torch.Tensor,
    actual: torch.Tensor,
    layer: Callable[[torch.Tensor], torch.Tensor],
    must_shift: bool = False,
) -> Iterator[_Mistake]:
    """The scales and shifts of an input that best explain what a linear `layer` made of it: one, or one a channel."""
    base = layer(torch.zeros_like(offered)) if offered.is_floating_point() and offered.numel() else None
    if not torch.is_tensor(base) or base.dtype == torch.bool:
        return
    parts = [torch.ones_like(offered)[None]]
    for dim in (1, offered.ndim - 1) if offered.ndim > 2 else ():
        if 1 < (count := offered.shape[dim]) <= _MOST_CHANNELS:
            sizes = [count if index == dim else 1 for index in range(offered.ndim)]
            parts.append(torch.eye(count, dtype=offered.dtype).view(count, *sizes).expand(count, *offered.shape))
    for masks in parts:
        terms = torch.cat([masks * offered, masks])
        effects = torch.stack([numeric(layer(term) - base).double().flatten() for term in terms], 1)
        target = (numeric(actual).double() - numeric(base)).reshape(-1, 1)
        if len(target) < 4 * len(terms) or not (effects.isfinite().all() and target.isfinite().all()):
            continue
        fit = torch.linalg.lstsq(effects, target, driver="gelsd").solution.flatten()
        scales, shifts = fit.view(2, -1)
        size = finite_norm(offered) / math.sqrt(offered.numel())
        shifts = shifts.where(shifts.abs() > _UNEXPLAINED * size * scales.abs(), 0)
        if shifts.any() or not must_shift:
            fitted = torch.tensordot(fit, terms.double(), 1).to(offered.dtype)
            yield _Mistake("normalisation", _affine_text(name, scales.tolist(), shifts.tolist()), {name: fitted})


def _affine_text(name: str, scales: list[float], shifts: list[float]) -> str:
    def listed(numbers: list[float]) -> str:
        texts = ", ".join(f"{number:.4g}" for number in numbers)
        return texts if len(numbers) == 1 else f"({texts}) by channel"

    return f"{name} is the given one times {listed(scales)}" + (f", plus {listed(shifts)}" if any(shifts) else "")


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return actual.shape == expected.shape and not measure(actual, expected).mismatches


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return finite_norm(numeric(actual).double() - numeric(expected).double())
