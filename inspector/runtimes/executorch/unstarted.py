"""Why a method that was being loaded never ran."""

from dataclasses import dataclass

from inspector.backends.cpu import KERNELS
from inspector.ir.finding import FAILURE, Finding, Place
from inspector.ir.graph import Graph, Node
from inspector.runtimes.executorch.pairing.links import kernel_op
from inspector.runtimes.executorch.program.reader import CompiledMethod

_MOST_NEEDS = 4
# The operators that every build of the runtime may have.
_LIBRARIES = ("aten.", "dim_order_ops.", "higher_order.", "_operator.", "builtins.", "math.", "torch.", "executorch")


@dataclass(frozen=True)
class UnstartedMethod:
    name: str
    graph: Graph
    backends: dict[Node, str]  # of the delegated nodes
    compiled: CompiledMethod | None


def unstarted_finding(method: UnstartedMethod, others_ran: bool) -> Finding | None:
    """A dump shows an attempt to load, but not whether it worked. Beside methods that ran, that needs a reason."""
    on_cpu = [node for node in method.graph.walk() if node not in method.backends and not node.implicit]
    if method.compiled:  # a later pass may have replaced a node
        called = {kernel_op(one.name or "").partition(".")[0] for one in method.compiled.instructions}
        on_cpu = [node for node in on_cpu if node.family in called]
    evidence = f"{method.name} was being loaded when the dump ends, and never ran"
    missing = [node for node in on_cpu if node.op.startswith("aten.") and node.outputs and node.family not in KERNELS]
    if missing:
        names = ", ".join(dict.fromkeys(node.op for node in missing))
        evidence += f". ExecuTorch's portable library has no kernel for {names}"
        remedy = "rewrite this line with other operators, decompose or delegate it, or register a kernel for it"
        return Finding(FAILURE, Place.of(missing[0], []), "missing kernel", evidence, remedy)
    if others_ran:
        return None
    custom = [node for node in on_cpu if not node.op.startswith(_LIBRARIES)]
    needs = [*dict.fromkeys(method.backends.values()), *dict.fromkeys(node.op for node in custom)][:_MOST_NEEDS]
    evidence += ". A dump does not show whether the load failed, the call was refused for its inputs, or none was made"
    remedy = (
        f"read the runtime's error. Check that it is built with {', '.join(needs) or 'all its kernels'}, and that the "
        "application calls the method with inputs of the exported types, shapes and dim orders"
    )
    return Finding(FAILURE, Place.of(next(iter(custom), None), []), "never ran", evidence, remedy)
