"""Whether what was written is what was later read or returned."""

from collections.abc import Iterator

import torch

from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.finding import MEMORY, Finding, Hypothesis, Place
from inspector.ir.graph import Values, outside_inputs
from inspector.ir.trace import Observation, Trace
from inspector.numerics.blocks import numeric
from inspector.numerics.layouts import dim_order, from_memory, to_bytes, to_memory
from inspector.numerics.magnitudes import errors_of
from inspector.numerics.metrics import identical

# Without the memory plan, each suspect costs a replay of the reader, so only the latest writers are tried.
_MOST_SUSPECTS = 24
_SAMPLE_BYTES = 64  # of the changed bytes, to look for in later tensors

_PLANNED = (
    "the memory plan is at fault, so check any planning pass of your own, or report it to ExecuTorch. Meanwhile, "
    "reorder the model so that this value is used before the other is made"
)
_UNEXPLAINED = (
    "look for a kernel or delegate that writes outside its output, or for an application that writes to the method's "
    "memory while it runs"
)


def changed_before_return(trace: Trace, name: str, position: int, written: torch.Tensor, read: torch.Tensor) -> Finding:
    return _changed(trace, name, written, read, None, f"it was returned as output {position}")


def overwritten_input(trace: Trace, name: str, read: torch.Tensor) -> Finding | None:
    """For an input that a delegate logged with other values than the given ones, if an earlier output has those."""
    reader = next((one for one in trace.observations if name in one.arguments), None)
    if reader is None or read.shape != trace.offered[name].shape:
        return None
    if _overwriter(trace, name, trace.offered[name], read, reader) is None:
        return None
    event = f"the delegate at instruction {reader.instruction} read it"
    return _changed(trace, name, trace.offered[name], read, reader, event)


def memory_hypotheses(subgraph: Subgraph) -> Iterator[Hypothesis]:
    """For a wrong output: an operand had changed by the time that it was read."""
    trace, reader, given = subgraph.trace, subgraph.observation, subgraph.given()
    operands = {name: value for name, value in given.items() if torch.is_tensor(value) and value.numel()}
    operands = {name: value for name, value in operands.items() if name not in trace.graph.weights}
    seen = {name: reader.arguments[name].read() for name in operands.keys() & reader.arguments}
    changed: Values = {
        name: value
        for name, value in seen.items()
        if value.shape == operands[name].shape and not identical(value, operands[name])
    }
    for name in outside_inputs(subgraph.nodes):
        if name in changed:
            event = f"the delegate at instruction {reader.instruction} read it"
            yield Hypothesis(_changed(trace, name, operands[name], changed[name], reader, event), changed)
        elif name in operands:
            yield from _overwrites(subgraph, name, operands[name])


def _changed(
    trace: Trace, name: str, written: torch.Tensor, read: torch.Tensor, reader: Observation | None, event: str
) -> Finding:
    writer, _ = _between(trace, name, written, reader)
    place, differing = _place(trace, name, writer), errors_of(read, written) > 0
    evidence = f"{int(differing.sum()):,} of the {differing.numel():,} elements of {name} had changed when {event}"
    if other := _overwriter(trace, name, written, read, reader):
        return Finding(MEMORY, place, "overwritten", f"{evidence}. {_named(other)} wrote over it", _PLANNED)
    content = "They are now 0" if not numeric(read)[differing].any() else "No logged tensor has the new values"
    return Finding(MEMORY, place, "overwritten", f"{evidence}. {content}", _UNEXPLAINED)


def _overwriter(
    trace: Trace, name: str, written: torch.Tensor, read: torch.Tensor, reader: Observation | None
) -> Observation | None:
    """The last output before the reader that the plan puts over a value, or that has the value's new bytes."""
    writer, later = _between(trace, name, written, reader)
    old, new = (to_bytes(tensor, dim_order(read)) for tensor in (written, read))
    places = (old != new).nonzero().flatten()
    sample = new[int(places[0]) : int(places[-1]) + 1][:_SAMPLE_BYTES].numpy().tobytes() if len(places) else b""
    for other in reversed(later):
        if _overlap(trace, writer.key[0] if writer else name, len(old), other) is not None or (
            len(set(sample)) > 2 and sample in _logged_bytes(other).numpy().tobytes()
        ):
            return other
    return None


def _overwrites(subgraph: Subgraph, name: str, operand: torch.Tensor) -> Iterator[Hypothesis]:
    """A kernel does not log its operands, so the plan says what was written over one, or else each writer is tried."""
    trace, reader, order = subgraph.trace, subgraph.observation, dim_order(operand)
    writer, later = _between(trace, name, operand, reader)
    owner, content = writer.key[0] if writer else name, to_bytes(operand, order)

    def hypothesis(writes: list[tuple[Observation, int]], evidence: str, is_proven: bool) -> Hypothesis:
        changed = content.clone()
        for other, offset in writes:
            source = _logged_bytes(other)[max(-offset, 0) :][: len(changed) - max(offset, 0)]
            changed[max(offset, 0) :][: len(source)] = source
        elements = changed != 0 if operand.dtype == torch.bool else changed.view(operand.dtype)
        finding = Finding(MEMORY, _place(trace, name, writer), "overwritten", evidence, _PLANNED)
        return Hypothesis(
            finding, {name: from_memory(elements, operand.shape, order)}, is_proven=is_proven, is_guess=not is_proven
        )

    if owner in trace.addresses:
        offsets = ((other, _overlap(trace, owner, len(content), other)) for other in later)
        if writes := [(other, offset) for other, offset in offsets if offset is not None]:
            evidence = f"the program puts the output of {_named(writes[-1][0])} over {name}"
            yield hypothesis(writes, f"{evidence}, which {_named(reader)} has yet to read", is_proven=True)
        own = _overlap(trace, owner, len(content), reader)
        if own is not None and not (own == 0 and _may_work_in_place(reader)):
            evidence = f"the program puts the output of {_named(reader)} over its own operand {name}"
            yield hypothesis([], evidence, is_proven=True)
        return
    for other in reversed(later[-_MOST_SUSPECTS:]):
        for offset in _likely_offsets(subgraph, operand, _size(other)):
            evidence = f"{_named(reader)} is right only if the output of {_named(other)} was written over {name}"
            yield hypothesis([(other, offset)], evidence, is_proven=False)


def _likely_offsets(subgraph: Subgraph, operand: torch.Tensor, size: int) -> list[int]:
    """Two tensors start or end together. An output as large as the operand may also show where the damage lies."""
    offsets = [0, operand.nbytes - size]
    if subgraph.actual.shape == operand.shape and not operand.is_complex():
        errors = to_memory(errors_of(subgraph.actual, subgraph.expected), dim_order(operand))
        wrong = (errors > 1e-3 * errors.nan_to_num(0, 0).max()).nonzero().flatten() * operand.itemsize
        if len(wrong):  # tensors start at multiples of 16 bytes
            offsets += [int(wrong[0]) // 16 * 16, (int(wrong[-1]) + operand.itemsize - size + 15) // 16 * 16]
    return [offset for offset in dict.fromkeys(offsets) if -size < offset < operand.nbytes]


def _between(
    trace: Trace, name: str, value: torch.Tensor, reader: Observation | None
) -> tuple[Observation | None, list[Observation]]:
    """The output that a value is, or a view of, and those written from then until its reader, or the end."""
    logged = [one for one in trace.observations if one.tensor and trace.observed.get(one.key) is one]
    end = logged.index(reader) if reader in logged else len(logged)
    while (
        reader
        and end
        and (logged[end - 1].instruction, logged[end - 1].iteration) == (reader.instruction, reader.iteration)
    ):
        end -= 1
    if name in trace.graph.inputs:
        return None, logged[:end]
    # Views and what a branch returns go by other names than the tensor that they are.
    same = (at for at in reversed(range(end)) if logged[at].value == name)
    alike = (at for at in reversed(range(end)) if _has_bytes(logged[at], value))
    start = next(same, None)
    start = next(alike, None) if start is None else start
    return (None, []) if start is None else (logged[start], logged[start + 1 : end])


def _overlap(trace: Trace, name: str, size: int, other: Observation) -> int | None:
    """How many bytes after a value's start the plan puts another output, if they overlap."""
    ours, theirs = trace.addresses.get(name), trace.addresses.get(other.key[0])
    if ours is None or theirs is None or ours[0] != theirs[0]:
        return None
    return offset if -_size(other) < (offset := theirs[1] - ours[1]) < size and _size(other) else None


def _may_work_in_place(kernel: Observation) -> bool:
    node = kernel.node
    return node is None or node.implicit or node.info.may_work_in_place


def _logged_bytes(observation: Observation) -> torch.Tensor:
    assert observation.tensor is not None
    tensor = observation.tensor.read()
    return to_bytes(tensor, dim_order(tensor))


def _size(observation: Observation) -> int:
    tensor = observation.tensor
    return tensor.numel * getattr(torch, tensor.dtype).itemsize if tensor else 0


def _has_bytes(observation: Observation, value: torch.Tensor) -> bool:
    return _size(observation) == value.nbytes and torch.equal(
        _logged_bytes(observation), to_bytes(value, dim_order(value))
    )


def _named(observation: Observation) -> str:
    name = observation.node.name if observation.node else observation.op
    return f"{name} (instruction {observation.instruction})"


def _place(trace: Trace, name: str, writer: Observation | None) -> Place:
    """That of the value which was lost."""
    if writer:
        return Place.observed(writer)
    node = trace.graph.producers.get(name) or next(iter(trace.graph.consumers.get(name, ())), None)
    return Place.of(node, trace.observations)
