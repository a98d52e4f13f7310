"""Links a run's instructions to one method's graph, or says why the run is not of that method."""

from dataclasses import dataclass, replace

from inspector.formats.etrecord import Method
from inspector.formats.events import Logged, TensorRef, flatten
from inspector.formats.graph import Graph, Node, Ref
from inspector.formats.runs import DELEGATE_CALL, KERNEL_CALL, Step
from inspector.mapping.delegates import link_delegate
from inspector.mapping.links import Link, Plan, kernel_link, kernel_op, names_fit
from inspector.mapping.schedule import Schedule
from inspector.mapping.unmapped import link_unmapped
from inspector.mapping.xnnpack import contradicts

# Compiler passes may replace a few operators after the graph was recorded. Beyond this share, it is another model.
_MAX_STRANGERS = 0.2


@dataclass(frozen=True)
class Misfit:
    reason: str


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


def make_plan(method: Method, graph: Graph, steps: list[Step], outputs: list[Logged]) -> Plan | Misfit:
    if not any(step.partial for step in steps) and (misfit := _output_misfit(graph, outputs)):
        return misfit
    first = {step.instruction: step for step in steps if step.iteration == 0}
    schedule = Schedule(graph, method, first)
    for instruction, handle in method.kernels.items():
        if instruction in first and not schedule.candidates[instruction]:
            step = first[instruction]
            for node in schedule.by_handle.get(handle, ()):
                if step.kernel and names_fit(step, node):
                    return Misfit(
                        f"instruction {instruction} logged {_describe(step.tensors)} "
                        f"where {node.name} makes {graph.specs.get(node.outputs[0])}"
                    )
    links = _link_mapped(schedule, method, first) | link_unmapped(graph, steps, {*method.kernels, *method.delegates})
    plan = Plan(method, graph, links)
    unknown = strangers(plan, steps)
    if len(unknown) > _MAX_STRANGERS * sum(_is_operator(step) for step in first.values()):
        return Misfit(f"the graph has no place for {describe_steps(unknown)}")
    return plan


def strangers(plan: Plan, steps: list[Step]) -> list[Step]:
    """The run's operators that the graph does not account for."""
    # Delegates inside branches and loops are in no map.
    has_bodies = any(node.bodies for node in plan.graph.nodes)
    return [
        step
        for step in steps
        if step.iteration == 0 and _is_operator(step)
        if (link := plan.links.get(step.instruction)) is None or (link.certain and not link.outputs)
        if not (has_bodies and link is None and step.call in (None, DELEGATE_CALL))
    ]


def doubtful(plan: Plan, steps: list[Step]) -> list[Step]:
    """The strangers, and the delegates whose kernels are not those of their nodes."""
    linked = (step for step in steps if step.iteration == 0 and step.instruction in plan.links)
    return strangers(plan, steps) + [step for step in linked if contradicts(step, plan.links[step.instruction])]


def describe_steps(steps: list[Step]) -> str:
    names = [
        f"instruction {step.instruction} ({kernel_op(step.kernel) if step.kernel else 'delegate'})"
        for step in steps[:3]
    ]
    return ", ".join(names) + (f" and {len(steps) - 3} more" if len(steps) > 3 else "")


def _is_operator(step: Step) -> bool:
    return bool(step.kernel or step.values or step.call == DELEGATE_CALL)


def _link_mapped(schedule: Schedule, method: Method, steps: dict[int, Step]) -> dict[int, Link]:
    links = {}
    doubted: set[int | None] = set()  # after one guess among a handle's nodes, the rest of them are guesses too
    for instruction in sorted([*method.kernels, *method.delegates]):
        if delegate := method.delegates.get(instruction):
            link = link_delegate(schedule, delegate, steps.get(instruction, Step(instruction, 0)))
        elif node := _next_kernel(schedule, schedule.candidates[instruction]):
            link = kernel_link(node)
        else:
            continue
        schedule.finish(link.nodes, list(filter(None, link.outputs)), packed=bool(delegate) or link.nodes[0].packed)
        shared = {node.handle for node in link.nodes if len(schedule.by_handle[node.handle]) > 1}
        if not link.certain:
            doubted |= shared
        links[instruction] = replace(link, certain=False) if doubted & shared else link
    return links


def _next_kernel(schedule: Schedule, candidates: tuple[Node, ...]) -> Node | None:
    # A lone candidate may run twice: a partitioner can copy a node.
    waiting = [node for node in candidates if node not in schedule.done or len(candidates) == 1]
    return min([node for node in waiting if schedule.is_ready(node)] or waiting, key=schedule.turn, default=None)


def _output_misfit(graph: Graph, outputs: list[Logged]) -> Misfit | None:
    logged = [value for value in flatten(outputs) if isinstance(value, TensorRef)]
    expected = [result.name for result in graph.results if isinstance(result, Ref) and result.name in graph.specs]
    if not logged or (len(logged) == len(expected) and all(map(graph.admits, expected, logged))):
        return None
    returned = ", ".join(str(graph.specs[name]) for name in expected[:3])
    return Misfit(f"the run returned {_describe(logged)} where the graph returns {returned}")


def _describe(tensors: list[TensorRef]) -> str:
    return ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors[:3])
