"""Links a run's instructions to one method's graph, or says why the run is not of that method."""

from dataclasses import dataclass, replace

from inspector.ir.graph import TAP, Graph, Node, Ref
from inspector.runtimes.executorch.etdump.events import Logged, TensorRef, flatten
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL, KERNEL_CALL, Step
from inspector.runtimes.executorch.etrecord.record import Method
from inspector.runtimes.executorch.pairing.candidates import Choices, kernel_choices
from inspector.runtimes.executorch.pairing.dataflow import Dataflow
from inspector.runtimes.executorch.pairing.delegates import link_delegate, stated_links
from inspector.runtimes.executorch.pairing.inside import contradicts
from inspector.runtimes.executorch.pairing.links import InstructionMap, Link, is_copy, kernel_op, names_fit
from inspector.runtimes.executorch.pairing.lowering import with_inserted_copies, with_integer_edges
from inspector.runtimes.executorch.pairing.relaid import (
    as_compiled,
    could_be_relaid,
    is_added_rearrangement,
    skipped_permutes,
)
from inspector.runtimes.executorch.pairing.schedule import Schedule
from inspector.runtimes.executorch.pairing.unmapped import link_unmapped, link_views
from inspector.runtimes.executorch.program.reader import CompiledMethod

# Compiler passes may replace a few operators after the graph was recorded. Beyond this share, it is another model.
_MAX_UNMATCHED = 0.2


@dataclass(frozen=True)
class Misfit:
    reason: str
    may_be_relaid: bool = False  # a later pass that moved permutes or views would explain it


def outline_misfit(method: Method, steps: list[Step], complete: bool) -> Misfit | None:
    """What the instruction maps alone can rule out."""
    for step in steps:
        is_kernel, is_delegate = step.instruction in method.kernels, step.instruction in method.delegates
        if (is_kernel and step.call not in (None, KERNEL_CALL)) or (
            is_delegate and step.call not in (None, DELEGATE_CALL)
        ):
            expected = "kernel" if is_kernel else "delegate"
            return Misfit(f"instruction {step.instruction} is a {expected} in the record and not in the dump")
    if complete and any(step.call for step in steps):
        absent = {*method.kernels, *method.delegates} - {step.instruction for step in steps}
        if absent:
            return Misfit(f"the record's instruction {min(absent)} never ran")
    return None


def map_instructions(
    method: Method, graph: Graph, steps: list[Step], outputs: list[Logged], compiled: CompiledMethod | None
) -> InstructionMap | Misfit:
    graph = with_integer_edges(graph, method, steps, outputs, compiled)
    if not any(step.partial for step in steps) and (misfit := _output_misfit(graph, outputs)):
        return misfit
    first = {step.instruction: step for step in steps if step.iteration == 0}
    links = link_unmapped(graph, steps, {*method.kernels, *method.delegates})
    flow = Dataflow(graph, compiled) if compiled else None
    kernels = kernel_choices(graph, method, first, links)
    kernels = flow.narrowed(kernels) if flow else kernels
    schedule = Schedule(graph, method, kernels)
    misfits = _shape_misfits(schedule, method, first, kernels)
    if conflict := next((misfit for misfit in misfits if not misfit.may_be_relaid), None):
        return conflict
    links |= _link_in_order(schedule, method, first, kernels, flow)
    graph, links = with_inserted_copies(graph, method, list(first.values()), links)
    pairing = InstructionMap(method, graph, links | link_views(graph, list(first.values()), links, flow))
    unknown = unmatched_steps(pairing, steps)
    skipped = skipped_permutes(pairing)
    has_added = any(map(is_added_rearrangement, unknown))
    if compiled and (misfits or skipped or has_added) and (rebuilt := as_compiled(pairing, compiled)):
        return rebuilt
    if misfits:
        return misfits[0]
    if len(unknown) > _MAX_UNMATCHED * sum(_is_operator(step) for step in first.values()):
        reason = f"the graph has no place for {describe_steps(unknown)}"
        return Misfit(reason, may_be_relaid=all(map(is_added_rearrangement, unknown)))
    if skipped and _logs_a_reader(graph, skipped[0], links, first):
        return Misfit(f"no instruction runs {skipped[0].name}", may_be_relaid=True)
    return pairing


def _shape_misfits(
    schedule: Schedule, method: Method, steps: dict[int, Step], kernels: dict[int, Choices]
) -> list[Misfit]:
    """Of the kernels that have a node's handle and name, and another type or shape."""
    misfits, graph = [], schedule.graph
    for instruction, handle in method.kernels.items():
        step = steps.get(instruction)
        if step is None or not step.kernel or kernels[instruction] or is_copy(step):
            continue
        nodes = [node for node in schedule.by_handle.get(handle, ()) if names_fit(step, node)]
        if nodes:
            reason = (
                f"instruction {instruction} logged {_describe(step.tensors)} "
                f"where {nodes[0].name} makes {graph.specs.get(nodes[0].outputs[0])}"
            )
            misfits.append(Misfit(reason, any(_has_its_elements(graph, node, step) for node in nodes)))
    return misfits


def _has_its_elements(graph: Graph, node: Node, step: Step) -> bool:
    spec = graph.specs.get(node.outputs[0])
    return spec is not None and any(could_be_relaid(spec, one.dtype, one.shape) for one in step.tensors[:1])


def _logs_a_reader(graph: Graph, node: Node, links: dict[int, Link], steps: dict[int, Step]) -> bool:
    """Timings hold in any layout. Logged tensors would be taken for wrong ones."""
    readers = set(graph.users(node))
    return any(steps[index].values for index, link in links.items() if index in steps and readers & set(link.nodes))


def unmatched_steps(pairing: InstructionMap, steps: list[Step]) -> list[Step]:
    """The run's operators that the graph does not account for."""
    # Delegates inside branches and loops are in no map.
    has_bodies = any(node.bodies for node in pairing.graph.nodes)
    has_taps = any(node.op == TAP for node in pairing.graph.nodes)  # their statistics are kernels with no node
    return [
        step
        for step in steps
        if step.iteration == 0 and _is_operator(step)
        if (link := pairing.links.get(step.instruction)) is None or (link.certain and link.backend and not link.outputs)
        if not (has_bodies and link is None and step.call in (None, DELEGATE_CALL))
        if not (has_taps and link is None and step.instruction not in pairing.method.kernels)
    ]


def doubtful(pairing: InstructionMap, steps: list[Step]) -> list[Step]:
    """The unmatched steps, and the delegates whose kernels are not those of their nodes."""
    linked = (step for step in steps if step.iteration == 0 and step.instruction in pairing.links)
    contradicted = [
        step
        for step in linked
        if (link := pairing.links[step.instruction]).backend and link.certain
        if contradicts(link, step.inside)
    ]
    return unmatched_steps(pairing, steps) + contradicted


def describe_steps(steps: list[Step]) -> str:
    names = [
        f"instruction {step.instruction} ({kernel_op(step.kernel) if step.kernel else 'delegate'})"
        for step in steps[:3]
    ]
    return ", ".join(names) + (f" and {len(steps) - 3} more" if len(steps) > 3 else "")


def _is_operator(step: Step) -> bool:
    return bool(step.kernel or step.values or step.call == DELEGATE_CALL)


def _link_in_order(
    schedule: Schedule, method: Method, steps: dict[int, Step], kernels: dict[int, Choices], flow: Dataflow | None
) -> dict[int, Link]:
    links, stated = {}, stated_links(schedule.graph, method)
    doubted: set[int | None] = set()  # after one guess among a handle's nodes, the rest of them are guesses too
    for instruction in sorted([*kernels, *method.delegates]):
        step = steps.get(instruction, Step(instruction, 0))
        if delegate := method.delegates.get(instruction):
            link = stated.get(instruction) or link_delegate(schedule, delegate, step, flow)
        else:
            choices = flow.agreeing(instruction, kernels[instruction]) if flow else kernels[instruction]
            # A mapped node may run twice, since a partitioner can copy it. A second copy is one that was inserted.
            may_repeat = len(choices) == 1 and instruction in method.kernels and not is_copy(step)
            if (node := schedule.next_among(choices, may_repeat)) is None:
                continue
            link = choices[node]
        if flow and link.certain:
            flow.learn(instruction, link)
        schedule.finish(link.nodes, list(filter(None, link.outputs)), packed=bool(delegate) or link.nodes[-1].packed)
        shared = {node.handle for node in link.nodes if len(schedule.by_handle[node.handle]) > 1}
        if not link.certain:
            doubted |= shared
        links[instruction] = replace(link, certain=False) if doubted & shared else link
    return links


def _output_misfit(graph: Graph, outputs: list[Logged]) -> Misfit | None:
    logged = [value for value in flatten(outputs) if isinstance(value, TensorRef)]
    expected = [result.name for result in graph.results if isinstance(result, Ref) and result.name in graph.specs]
    if not logged or (len(logged) == len(expected) and all(map(graph.admits, expected, logged))):
        return None
    returned = ", ".join(str(graph.specs[name]) for name in expected[:3])
    return Misfit(f"the run returned {_describe(logged)} where the graph returns {returned}")


def _describe(tensors: list[TensorRef]) -> str:
    return ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors[:3])
