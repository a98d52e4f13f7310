"""The likely cause of a faulty output. "unknown" beats a guess."""

from collections.abc import Iterator
from typing import Any

import torch

from inspector.analysis.diagnosis import patterns
from inspector.analysis.diagnosis.patterns import Cause, Pair, distinct
from inspector.analysis.evidence import Evidence
from inspector.analysis.judging import traits
from inspector.analysis.judging.scene import Scene
from inspector.analysis.judging.verdict import Verdict, errors_of
from inspector.formats.graph import Node, outside_inputs
from inspector.mapping.links import layers
from inspector.numerics.blocks import numeric
from inspector.numerics.metrics import identical
from inspector.numerics.names import dtype_name
from inspector.numerics.rounding import MASK, is_inexact, norm
from inspector.replay.interpreter import Values

UNKNOWN = "unknown"

_NARROW = (torch.bfloat16, torch.float16)


def likely_cause(scene: Scene, verdict: Verdict, previous: Evidence | None) -> Cause:
    """`previous` is the same method's run before this one."""
    wrong = errors_of(scene.actual, scene.expected) > verdict.limit()
    pair = Pair(numeric(scene.actual).double(), numeric(scene.expected).double(), wrong, channel_dim(scene))
    cause = next(filter(None, _candidates(scene, pair, previous)), None) or _unknown(pair)
    inputs, graph = outside_inputs(scene.nodes), scene.evidence.graph
    if inputs and graph.weights.issuperset(inputs) and graph.state.keys().isdisjoint(inputs):
        return Cause(cause.name, f"{cause.evidence}. It reads only weights, so the device's may not be the record's")
    return cause


def channel_dim(scene: Scene) -> int:
    """The second dimension for images and convolutions, else the last."""
    makers = [node for node in layers(scene.nodes) if node.family == "convolution" or traits.is_product(node)]
    rank = scene.actual.ndim
    if makers and traits.is_product(makers[-1]):
        return -1
    return 1 if rank >= 4 or (makers and rank == 3) else -1


def _candidates(scene: Scene, pair: Pair, previous: Evidence | None) -> Iterator[Cause | None]:
    """The most specific first."""
    yield _unset_state(scene, pair)
    yield patterns.all_zeros(pair)
    yield _stale(scene, previous, own_input=False)
    if is_inexact(scene.actual):
        yield patterns.infinite_where_largest(pair) or _beyond_float16(scene, pair)
    else:
        yield patterns.wrapped_around(pair)
    if (pair.actual.isfinite() != pair.expected.isfinite()).any():
        yield patterns.confined(pair)  # no fit to the finite elements would explain the others
        return
    yield patterns.saturation(pair)
    yield patterns.axes_permuted(pair)
    yield _reduced_precision(scene, pair)
    yield patterns.confined(pair)
    yield patterns.scale_or_offset(pair)
    yield patterns.shuffled(pair)
    yield _stale(scene, None, own_input=True)


def _unknown(pair: Pair) -> Cause:
    count, total = int(pair.wrong.sum()), pair.wrong.numel()
    if broken := int((pair.wrong & ~pair.actual.isfinite()).sum()):
        return Cause(UNKNOWN, f"{broken:,} of {total:,} elements are NaN or Inf where the reference is not")
    if not count:
        return Cause(UNKNOWN, "no element is far off, but together they are")
    largest = float(pair.error.abs().max())
    return Cause(UNKNOWN, f"{count:,} of {total:,} elements are wrong, by up to {largest:.3g}, in no known pattern")


def _stale(scene: Scene, previous: Evidence | None, own_input: bool) -> Cause | None:
    """An output that equals its `own_input` is more often a weight of 0 or 1, so that is considered last."""
    actual, step = scene.actual, scene.slot.step
    if distinct(numeric(actual).double()) < 4:
        return None  # too plain to be known again
    earlier = previous.device(scene.value, step.iteration) if previous else None
    if previous and earlier is not None and identical(earlier, actual):
        return Cause("stale data", f"it is, bit for bit, the same output of run {previous.run.number}")
    inputs = outside_inputs(scene.nodes)
    for slot in reversed(scene.evidence.slots[: scene.evidence.slots.index(scene.slot)]):
        if (slot.value in inputs) != own_input:
            continue
        if slot.node and slot.value and slot.tensor and slot.tensor.numel == actual.numel():
            other = scene.evidence.device(slot.value, slot.step.iteration)
            if other is not None and other.dtype == actual.dtype and identical(other.flatten(), actual.flatten()):
                what = "its own input, the output" if own_input else "the earlier output"
                return Cause("stale data", f"it is, bit for bit, {what} of {slot.node.name}")
    return None


def _unset_state(scene: Scene, pair: Pair) -> Cause | None:
    """ExecuTorch does not store what a mutable buffer starts with, unless it is asked to."""
    given, state = scene.given(), scene.evidence.graph.state
    zeros = {name: torch.zeros_like(value) for name, value in given.items() if name in state and torch.is_tensor(value)}
    if not zeros or not torch.is_tensor(result := scene.recompute(given=given | zeros)):
        return None
    if not pair.explained_by(numeric(result).double()):
        return None
    evidence = f"it is right if {' and '.join(zeros)} held zeros; InitializedMutableBufferPass stores first values"
    return Cause("unset state", evidence)


def _beyond_float16(scene: Scene, pair: Pair) -> Cause | None:
    if not (pair.wrong & ~pair.actual.isfinite()).any() or not _fits(pair.actual, torch.float16):
        return None
    if distinct(pair.actual[pair.actual.isfinite()]) < 2:
        return None
    largest = 0.0

    def visit(node: Node, _: int, values: Values) -> list[Any]:
        nonlocal largest
        results = scene.evidence.evaluate(node, values)
        for value in (*results, *(values[name] for name in node.inputs)):
            if torch.is_tensor(value) and value.is_floating_point() and value.numel():
                largest = max(largest, float(value.float().nan_to_num(0, 0, 0).abs().max()))
        return results

    scene.recompute(visit)
    if largest <= torch.finfo(torch.float16).max:
        return None
    return Cause("overflow", f"its results fit float16, and values on the way reach {largest:.3g}, which does not")


def _reduced_precision(scene: Scene, pair: Pair) -> Cause | None:
    if not scene.actual.is_floating_point() or distinct(pair.expected) < 4:
        return None
    for dtype in _NARROW:
        name = dtype_name(dtype)
        scale = norm(pair.expected[pair.expected > MASK].nan_to_num(0, 0, 0))
        if norm(pair.error) > 20 * torch.finfo(dtype).eps * scale:
            continue
        if _fits(pair.actual, dtype) and not _fits(pair.expected, dtype):
            return Cause("reduced precision", f"every element is a {name} value; if that is meant, state the precision")
        given, weights = scene.given(), scene.evidence.graph.weights
        # A layer's matrix may reach it through a transpose, and its bias may be left as it is.
        for what, names in (("weights", weights), ("inputs and weights", given)):
            rounded = {
                key: value.to(dtype).to(value.dtype)
                for key, value in given.items()
                if key in names and torch.is_tensor(value) and value.is_floating_point()
            }
            for chosen in (rounded, {key: value for key, value in rounded.items() if value.ndim > 1}):
                result = scene.recompute(given=given | chosen) if chosen else None
                if isinstance(result, torch.Tensor) and pair.explained_by(numeric(result).double()):
                    return Cause("reduced precision", f"it is right for {what} rounded to {name}")
    return None


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool(((tensor.to(dtype).to(tensor.dtype) == tensor) | tensor.isnan()).all())
