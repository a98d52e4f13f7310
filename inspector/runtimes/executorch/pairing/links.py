"""What a mapping consists of, and when a logged kernel fits a node."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from inspector.ir.graph import Graph, Node, Origin, common_module, layers
from inspector.ir.trace import CPU
from inspector.runtimes.executorch.etdump.events import LOGGABLE, TensorRef, flatten
from inspector.runtimes.executorch.etdump.runs import Step
from inspector.runtimes.executorch.etrecord.record import Method
from inspector.runtimes.executorch.program.reader import PlannedTensor

COPIES = ("_to_copy", "_to_dim_order_copy", "clone", "_clone_dim_order")
_SAME_KERNEL = {"_to_dim_order_copy": "_to_copy", "_clone_dim_order": "clone", "_empty_dim_order": "empty"}


@dataclass(frozen=True)
class Link:
    """The nodes behind one instruction: one for most kernels, many for a fused one or a delegate.

    `outputs` names the last values that it logs and `inputs`, for a delegate, those before them.
    Either is empty where it could not be worked out. A link that is not `certain` has the right handles,
    but which of their nodes it has is a guess, and each output counts only once its value has confirmed it.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[str | None, ...]
    inputs: tuple[str, ...] = ()
    backend: str | None = None
    certain: bool = True
    main: Node | None = None  # of a fused kernel, the node that it is named after
    inferred: bool = False  # a view, placed by its order alone
    exact: bool = False  # the files state the order of `inputs`
    doubted_inputs: frozenset[str] = frozenset()  # those that could as well be another of the logged arguments

    def within(self, graph: Graph) -> "Link":
        """The same link in a changed copy of its graph."""
        nodes = tuple(graph.by_name[node.name] for node in self.nodes)
        return replace(self, nodes=nodes, main=self.main and graph.by_name[self.main.name])

    @property
    def origin(self) -> Origin:
        """A delegate belongs to the innermost module that holds its layers, and has a line only if they share it."""
        origins = [node.origin for node in layers([self.main] if self.main else self.nodes)]
        module = common_module([origin.module for origin in origins if origin.module is not None])
        if len({origin.source for origin in origins}) == 1:
            return Origin(module, origins[0].source, origins[0].code)
        return Origin(module)


@dataclass(frozen=True, eq=False)
class InstructionMap:
    """The links of a run, by instruction."""

    method: Method
    graph: Graph
    links: dict[int, Link]
    # Only of a graph that was rebuilt from the program: the weights that are the program's, and not the record's.
    constants: dict[str, PlannedTensor] = field(default_factory=dict)
    is_rebuilt: bool = False

    def backends(self) -> dict[Node, str]:
        return {node: link.backend or CPU for link in self.links.values() for node in link.nodes}


def merged_links(pairings: Iterable[InstructionMap | None]) -> dict[int, Link]:
    """The links of several runs of one method, which may have taken different branches."""
    return {index: link for pairing in dict.fromkeys(pairings) if pairing for index, link in pairing.links.items()}


def kernel_op(kernel: str) -> str:
    """The operator in a kernel's name: "add.out" for both "native_call_add.out" and "ns::add.out"."""
    return kernel.removeprefix("native_call_").rpartition("::")[2]


def is_copy(step: Step) -> bool:
    return kernel_op(step.kernel or "").partition(".")[0] in COPIES


def is_numbers(argument: object) -> bool:
    return all(isinstance(item, int | float) for item in (argument if isinstance(argument, list) else [argument]))


def names_fit(step: Step, node: Node) -> bool:
    return step.kernel is None or _same_kernel(step.kernel, node.family)


@lru_cache(maxsize=4096)
def _same_kernel(kernel: str, family: str) -> bool:
    ours, theirs = (name.rstrip("_") for name in (family, kernel_op(kernel).partition(".")[0]))
    return _SAME_KERNEL.get(ours, ours) == _SAME_KERNEL.get(theirs, theirs)


def is_loggable(graph: Graph, value: str | None) -> bool:
    return value not in graph.specs or graph.specs[value].dtype in LOGGABLE


def shown(step: Step, graph: Graph, names: Iterable[str]) -> list[str]:
    """Those of `names` that the step's values can include."""
    return [name for name in names if not step.partial or is_loggable(graph, name)]


def shapes_fit(step: Step, node: Node, graph: Graph) -> bool:
    """A kernel logs all its results, or only its last. Those that nothing reads may have any shape."""
    if step.failed:
        return True  # it may have stopped before it gave its results their shapes
    logged, names = flatten(step.values), shown(step, graph, node.results)
    if len(logged) > len(names):
        return not node.results  # a kernel that only writes in place still logs its last argument
    if step.partial and step.kernel and not logged and len(names) == len(node.results) > 0:
        return False
    return all(
        graph.admits(name, value) or not graph.is_used(name)
        for name, value in zip(reversed(names), reversed(logged), strict=False)
        if isinstance(value, TensorRef)
    )


def fits(step: Step, node: Node, graph: Graph) -> bool:
    return names_fit(step, node) and shapes_fit(step, node, graph)


def kernel_link(node: Node) -> Link:
    return Link((node,), node.results)
