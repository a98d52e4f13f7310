"""Builds a run's Trace: pairs what was logged with the graph, and gathers the weights and the inputs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from inspector.backends.registry import arithmetic_of, backend_for
from inspector.ir.graph import Origin, TensorSpec, Values
from inspector.ir.inputs import GivenInputs
from inspector.ir.trace import (
    CPU,
    DELEGATE,
    FAILED,
    INSIDE_DELEGATE,
    KERNEL,
    MODULE,
    NO_NODE,
    UNKNOWN_TYPE,
    Observation,
    StoredTensor,
    Trace,
)
from inspector.ir.unknown import INPUT_UNKNOWN, Unknown
from inspector.numerics.metrics import identical
from inspector.replay.interpreter import AtenOracle
from inspector.replay.operators import Implementation
from inspector.runtimes.executorch.compiled import addresses, compiled_node, read_constant
from inspector.runtimes.executorch.etdump.buffer import DebugBuffer, can_inflate
from inspector.runtimes.executorch.etdump.events import Events, TensorRef, flatten
from inspector.runtimes.executorch.etdump.runs import (
    DELEGATE_CALL,
    MODULE_CALL,
    RunRows,
    Step,
    run_outputs,
    run_steps,
    split_module,
)
from inspector.runtimes.executorch.etrecord.record import Record
from inspector.runtimes.executorch.pairing.inside import nodes_inside
from inspector.runtimes.executorch.pairing.links import InstructionMap, Link, kernel_op
from inspector.runtimes.executorch.pairing.methods import MethodMatch
from inspector.runtimes.executorch.pairing.slots import LoggedInput, Slot, logged_inputs, output_slots
from inspector.runtimes.executorch.pairing.ties import break_ties
from inspector.runtimes.executorch.program.reader import Program


class TraceBuilder:
    def __init__(self, events: Events, buffer: DebugBuffer, record: Record | None, program: Program | None) -> None:
        self._events, self._buffer, self._record, self._program = events, buffer, record, program
        self._settled: dict[InstructionMap, InstructionMap] = {}  # ties are broken once, on the first run's values

    def without_graph(self, run: RunRows, method: str | None) -> Trace:
        observations = []
        for step in run_steps(self._events, run):
            op, module = split_module(step.kernel or "")
            kind = {MODULE_CALL: MODULE, DELEGATE_CALL: DELEGATE}.get(step.call or "", KERNEL)
            # Nothing tells a delegate's results from its arguments, but those come first.
            for output, tensor in enumerate(step.tensors[-1:] if kind == DELEGATE else step.tensors):
                problem = FAILED if step.failed else NO_NODE if can_inflate(tensor) else UNKNOWN_TYPE
                place = step.instruction, step.iteration, output
                observations.append(
                    Observation(*place, kind, self._stored(tensor), op, origin=Origin(module), problem=problem)
                )
        return Trace(run.number, method, run.complete, observations=observations, outputs=self._outputs(run))

    def with_graph(
        self, run: RunRows, match: MethodMatch, tensors: bool, offered: GivenInputs | None, is_state_known: bool
    ) -> Trace:
        """Without `tensors`, as if none had been logged, so that no buffer is needed."""
        pairing = match.pairing
        assert self._record is not None
        assert pairing is not None
        graph, steps = pairing.graph, run_steps(self._events, run)
        steps = steps if tensors else [replace(step, values=[], inner=[]) for step in steps]
        weights = self._weights(pairing)
        self._buffer.check([tensor for step in steps for tensor in step.tensors])
        bound = offered.bind(graph, run.number) if offered else {}
        inputs, assumed, notes = self._run_inputs(run, pairing, steps, bound, offered.name if offered else None)
        if not is_state_known:
            assumed |= set(graph.state)
        if tensors and pairing not in self._settled:
            evaluate = AtenOracle(_replacements(pairing, steps))
            self._settled[pairing] = break_ties(pairing, steps, self._buffer, weights | inputs, evaluate)
        pairing = self._settled[pairing] if tensors else pairing
        backends = {node: link.backend for link in pairing.links.values() if link.backend for node in link.nodes}
        trace = Trace(
            run=run.number,
            method=pairing.method.name,
            complete=run.complete,
            graph=graph,
            given=weights | inputs,
            assumed=assumed,
            observations=self._observations(pairing, steps),
            outputs=self._outputs(run),
            backends=backends,
            oracle=AtenOracle(_replacements(pairing, steps)),
            arithmetic=arithmetic_of(backends.values()),
            notes=notes,
            offered=bound,
            failure=next((self._failure(pairing, step) for step in steps if step.failed), None),
        )
        if match.compiled is None or self._program is None:
            return trace
        compiled = partial(compiled_node, graph, match.compiled, self._program.source)
        return replace(trace, addresses=addresses(pairing, match.compiled), compiled=compiled)

    def _weights(self, pairing: InstructionMap) -> Values:
        assert self._record is not None
        weights = self._record.placeholder_values(pairing.method.program or "", self._record.graph(pairing.method))
        for name, tensor in pairing.constants.items():
            assert self._program is not None
            constant = read_constant(self._program.source, tensor)
            weights[name] = Unknown("the program's constant cannot be read") if constant is None else constant
        return weights

    def _failure(self, pairing: InstructionMap, step: Step) -> Observation:
        link = pairing.links.get(step.instruction)
        node = link.main or link.nodes[-1] if link and link.nodes else None
        return self._observation(pairing, Slot(step, link, node, 0, None, None))

    def _observations(self, pairing: InstructionMap, steps: list[Step]) -> list[Observation]:
        found: list[Observation] = []
        for step in steps:
            found += self._inside_delegate(pairing, step)
            found += [self._observation(pairing, slot) for slot in output_slots(pairing, [step])]
        # A partitioner may copy a node. The last copy is the one that is compared.
        judged = [one for one in found if not one.problem and one.kind != INSIDE_DELEGATE]
        earlier = set(judged) - set({one.key: one for one in judged}.values())
        return [
            replace(one, problem="computed again by a later instruction") if one in earlier else one for one in found
        ]

    def _observation(self, pairing: InstructionMap, slot: Slot) -> Observation:
        node, link, step = slot.node, slot.link, slot.step
        op, origin = step.kernel and kernel_op(step.kernel), link.origin if link else Origin()
        if node and not (link and link.main):  # a fused kernel goes by its own name, and its main operator's place
            op, origin = node.op, node.origin
        spec = pairing.graph.specs.get(slot.value or "")
        return Observation(
            instruction=step.instruction,
            iteration=step.iteration,
            output=slot.output,
            kind=DELEGATE if slot.is_delegate else KERNEL,
            tensor=self._stored(slot.tensor, spec) if slot.tensor else None,
            op=op or (link.main.op if link and link.main else node.op if node else None),
            backend=(link.backend if link else None) if slot.is_delegate else CPU,
            origin=origin,
            value=slot.value,
            node=node,
            nodes=link.nodes if link else (),
            debug_handle=node.handle if node else pairing.method.kernels.get(step.instruction),
            problem=_problem(slot),
            arguments={
                name: self._stored(argument.tensor, pairing.graph.specs.get(name))
                for name, argument in logged_inputs(pairing, [step]).items()
                if name not in argument.link.doubted_inputs and can_inflate(argument.tensor)
            },
        )

    def _inside_delegate(self, pairing: InstructionMap, step: Step) -> Iterator[Observation]:
        """An identifier's tensor is the result of the last of its nodes that it fits, or else of the last."""
        graph, link = pairing.graph, pairing.links.get(step.instruction)
        backend, tied = link.backend if link else None, {}
        if step.inner and link and (delegate := pairing.method.delegates.get(step.instruction)):
            found, inferred = nodes_inside(delegate, link, [identifier for identifier, _ in step.inner])
            tied = {} if inferred else found
        counts: Counter[str] = Counter()
        for identifier, tensor in step.inner:
            output = counts[identifier]
            counts[identifier] += 1
            nodes = [
                node for node in tied.get(identifier, ()) if graph.specs.keys() & node.outputs[output : output + 1]
            ]
            fitting = [node for node in nodes if graph.admits(node.outputs[output], tensor)] or nodes
            node = fitting[-1] if fitting else None
            value = node.outputs[output] if node else None
            slot = Slot(step, Link(tuple(nodes), (), backend=backend), node, output, value, tensor)
            stored = StoredTensor(tensor.dtype, tensor.shape, partial(self._transformed, backend, identifier, tensor))
            yield replace(self._observation(pairing, slot), kind=INSIDE_DELEGATE, tensor=stored)

    def _transformed(self, backend: str | None, identifier: str, tensor: TensorRef) -> torch.Tensor:
        transform, logged = backend_for(backend).transform, self._buffer.read(tensor)
        return transform(identifier, logged) if transform else logged

    def _stored(self, tensor: TensorRef, spec: TensorSpec | None = None) -> StoredTensor:
        def read() -> torch.Tensor:
            """In the graph's terms, where the two name one thing differently."""
            logged = self._buffer.read(tensor)
            if spec and logged.numel() == 1 and set(spec.shape) <= {1}:
                logged = logged.reshape([1] * len(spec.shape))
            return logged.view(torch.uint16) if spec and logged.dtype == torch.bits16 else logged

        return StoredTensor(tensor.dtype, tensor.shape, read)

    def _outputs(self, run: RunRows) -> list[Any]:
        logged = flatten(run_outputs(self._events, run))
        return [self._stored(value) if isinstance(value, TensorRef) else value for value in logged]

    def _run_inputs(
        self, run: RunRows, pairing: InstructionMap, steps: list[Step], given: Values, file: str | None
    ) -> tuple[Values, frozenset[str], tuple[str, ...]]:
        """The inputs, those of them that are only assumed, and doubts. With no `file`, none were given."""
        graph = pairing.graph
        # A delegate's arguments are logged after the call, by when an input that the model writes to may have changed.
        found = logged_inputs(pairing, steps)
        logged = {name: found[name] for name in graph.inputs if name in found and name not in graph.writes}
        seen = {name: self._buffer.read(argument.tensor) for name, argument in logged.items()}
        doubted = {name for name, argument in logged.items() if name in argument.link.doubted_inputs}
        if file is None:
            unseen = [name for name in graph.inputs if name not in seen]
            recorded = self._record.recorded_inputs(pairing.method, graph) if unseen and self._record else None
            return (recorded or dict.fromkeys(unseen, INPUT_UNKNOWN)) | seen, frozenset([*unseen, *doubted]), ()

        differing = [name for name in logged if not self._was_passed(given[name], logged[name])]
        # After another instruction has read an input, the log may be of what overwrote it. The diagnosis finds out.
        differing = [
            name for name in differing if name in doubted or _first_reader(pairing, steps, name) is logged[name].link
        ]
        replaced = {name: seen[name] for name in differing if name not in doubted}
        effect = "the device's is used" if len(replaced) == len(differing) else "give model.pte to say which"
        note = (
            f"{file}: run {run.number} had another {' and '.join(differing)} on the device, as its "
            f"delegate's log shows; {effect}"
        )
        return given | replaced, frozenset(doubted.intersection(differing)), (note,) if differing else ()

    def _was_passed(self, given: torch.Tensor, logged: LoggedInput) -> bool:
        """Unless the files state the arguments' order, a match with any of them will do."""
        tensors = [logged.tensor] if logged.link.exact else logged.beside
        alike = [tensor for tensor in tensors if can_inflate(tensor) and tensor.numel == given.numel()]
        return any(identical(self._buffer.read(tensor).reshape(given.shape), given) for tensor in alike)


def _first_reader(pairing: InstructionMap, steps: list[Step], name: str) -> Link | None:
    links = (pairing.links.get(step.instruction) for step in steps)
    return next((link for link in links if link and any(name in node.inputs for node in link.nodes)), None)


def _problem(slot: Slot) -> str | None:
    if slot.step.failed:
        return FAILED
    if slot.value is None:
        return "node uncertain" if slot.link and not slot.link.certain else NO_NODE
    if slot.tensor is None:
        return "not logged"
    return None if can_inflate(slot.tensor) else UNKNOWN_TYPE


def _replacements(pairing: InstructionMap, steps: list[Step]) -> dict[str, Implementation]:
    replaced: dict[str, Implementation] = {}
    for step in steps:
        if link := pairing.links.get(step.instruction):
            replaced |= backend_for(link.backend or CPU).replacements(pairing.graph, link.nodes, step.inside)
    return replaced
