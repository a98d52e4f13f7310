"""The likely cause of a faulty output. "unknown" beats a guess."""

from collections.abc import Iterator

import torch

from inspector.accuracy.diagnosis import patterns, semantics, variants
from inspector.accuracy.diagnosis.patterns import Cause, Mismatch, distinct
from inspector.accuracy.diagnosis.stale import OlderTensors
from inspector.accuracy.judging.output import JudgedOutput
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import outside_inputs
from inspector.numerics.blocks import numeric
from inspector.numerics.magnitudes import finite_norm, is_inexact, norm
from inspector.numerics.names import dtype_name
from inspector.replay.interpreter import Computed, replay

UNKNOWN = "unknown"

_NARROW = (torch.bfloat16, torch.float16)


def likely_cause(output: JudgedOutput, older: OlderTensors) -> Cause:
    subgraph, wrong = output.subgraph, output.wrong_elements()
    actual, expected = numeric(subgraph.actual).double(), numeric(subgraph.expected).double()
    mismatch = Mismatch(actual, expected, wrong, subgraph.channel_axis, subgraph.node.info.is_channels_last)
    cause = next(filter(None, _candidates(output, mismatch, older)), None) or _unknown(mismatch)
    inputs, graph = outside_inputs(subgraph.nodes), subgraph.trace.graph
    reads_only_weights = inputs and graph.weights.issuperset(inputs) and graph.state.keys().isdisjoint(inputs)
    if reads_only_weights and not subgraph.trace.is_own:
        return Cause(cause.name, f"{cause.evidence}. It reads only weights, so the device's may not be the record's")
    if cause.name != semantics.SATURATION and semantics.may_have_saturated(subgraph):
        hint = "Its weights use all 8 bits, which saturate on x86 CPUs without VNNI; try reduce_range=True"
        return Cause(cause.name, f"{cause.evidence}. {hint}")
    if op := subgraph.borrowed_op:
        caveat = f"The reference for {op} is not independent: it is the runtime's own kernel, alone and unoptimised"
        return Cause(cause.name, f"{cause.evidence}. {caveat}")
    return cause


def _candidates(output: JudgedOutput, mismatch: Mismatch, older: OlderTensors) -> Iterator[Cause | None]:
    """The most specific first."""
    subgraph = output.subgraph
    yield semantics.nan_handling(subgraph, mismatch, output.mishandles_nan)
    yield semantics.dim_order_ignored(subgraph, mismatch)
    yield semantics.pair_saturation(subgraph, mismatch)
    yield semantics.integer_semantics(subgraph, mismatch)
    yield semantics.cancellation(subgraph, mismatch)
    yield patterns.all_zeros(mismatch)
    yield _with_one_change(output, mismatch)
    yield older.other_output(subgraph)
    if is_inexact(subgraph.actual):
        yield patterns.infinite_where_largest(mismatch) or _beyond_float16(subgraph, mismatch)
    else:
        yield patterns.wrapped_around(mismatch)
    if (mismatch.actual.isfinite() != mismatch.expected.isfinite()).any():
        yield patterns.confined(mismatch)  # no fit to the finite elements would explain the others
        return
    if _fits(mismatch.actual, torch.float16) and is_inexact(subgraph.actual):
        yield patterns.stuck_in_float16(mismatch, any(subgraph.work[node].sum_length for node in subgraph.roundings))
    yield patterns.saturation(mismatch)
    yield patterns.missing_clamp(mismatch)
    yield patterns.axes_permuted(mismatch)
    yield patterns.shifted(mismatch)
    yield _reduced_precision(subgraph, mismatch)
    yield patterns.confined(mismatch)
    yield patterns.scale_or_offset(mismatch)
    yield patterns.shuffled(mismatch)


def _with_one_change(output: JudgedOutput, mismatch: Mismatch) -> Cause | None:
    """An activation that was dropped has a name of its own."""
    cause = variants.reproducing_variant(output, mismatch)
    is_finite = bool(mismatch.actual.isfinite().all() and mismatch.expected.isfinite().all())
    return (patterns.missing_clamp(mismatch) if cause and is_finite else None) or cause


def _unknown(mismatch: Mismatch) -> Cause:
    count, total = int(mismatch.wrong.sum()), mismatch.wrong.numel()
    if broken := int((mismatch.wrong & ~mismatch.actual.isfinite()).sum()):
        return Cause(UNKNOWN, f"{broken:,} of {total:,} elements are NaN or Inf where the reference is not")
    if not count:
        return Cause(UNKNOWN, "no element is far off, but together they are")
    largest = float(mismatch.error.abs().max())
    return Cause(UNKNOWN, f"{count:,} of {total:,} elements are wrong, by up to {largest:.3g}, in no known pattern")


def _beyond_float16(subgraph: Subgraph, mismatch: Mismatch) -> Cause | None:
    if not (mismatch.wrong & ~mismatch.actual.isfinite()).any() or not _fits(mismatch.actual, torch.float16):
        return None
    if distinct(mismatch.actual[mismatch.actual.isfinite()]) < 2:
        return None
    sizes = [0.0]

    def note_sizes(computed: Computed) -> None:
        for value in (*computed.results.values(), *(computed.at_hand[name] for name in computed.node.inputs)):
            if torch.is_tensor(value) and value.is_floating_point() and value.numel():
                sizes.append(float(value.float().nan_to_num(0, 0, 0).abs().max()))

    replay(subgraph.trace.graph, subgraph.given(), subgraph.trace.oracle, nodes=subgraph.nodes, on_node=note_sizes)
    largest = max(sizes)
    if largest <= torch.finfo(torch.float16).max:
        return None
    return Cause("overflow", f"its results fit float16, and values on the way reach {largest:.3g}, which does not")


def _reduced_precision(subgraph: Subgraph, mismatch: Mismatch) -> Cause | None:
    if not subgraph.actual.is_floating_point() or distinct(mismatch.expected) < 4:
        return None
    for dtype in _NARROW:
        name = dtype_name(dtype)
        scale = finite_norm(subgraph.unmasked(mismatch.expected))
        if norm(mismatch.error) > 20 * torch.finfo(dtype).eps * scale:
            continue
        if _fits(mismatch.actual, dtype) and not _fits(mismatch.expected, dtype):
            return Cause("reduced precision", f"every element is a {name} value; if that is meant, state the precision")
        given, weights = subgraph.given(), subgraph.trace.graph.weights
        # A layer's matrix may reach it through a transpose, and its bias may be left as it is.
        for what, names in (("weights", weights), ("inputs and weights", given)):
            rounded = {
                key: value.to(dtype).to(value.dtype)
                for key, value in given.items()
                if key in names and torch.is_tensor(value) and value.is_floating_point()
            }
            for chosen in (rounded, {key: value for key, value in rounded.items() if value.ndim > 1}):
                result = subgraph.recompute(given=given | chosen) if chosen else None
                if isinstance(result, torch.Tensor) and mismatch.explained_by(numeric(result).double()):
                    return Cause("reduced precision", f"it is right for {what} rounded to {name}")
    return None


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool(((tensor.to(dtype).to(tensor.dtype) == tensor) | tensor.isnan()).all())
