"""What a mapping consists of, and when a logged kernel fits a node."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from inspector.formats.etrecord import Method
from inspector.formats.events import TensorRef, flatten
from inspector.formats.graph import Graph, Node, Origin
from inspector.formats.origins import common_module, is_quantizer
from inspector.formats.program import CompiledMethod
from inspector.formats.runs import Step

CPU = "cpu"  # the backend of a kernel
XNNPACK = "XnnpackBackend"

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
class Plan:
    """The links of a run, by instruction."""

    method: Method
    graph: Graph
    links: dict[int, Link]
    compiled: CompiledMethod | None = None


def merged_links(plans: Iterable[Plan | None]) -> dict[int, Link]:
    """The links of several runs of one method, which may have taken different branches."""
    return {index: link for plan in dict.fromkeys(plans) if plan for index, link in plan.links.items()}


def modules_behind(graph: Graph, link: Link, value: str | None) -> list[str]:
    """The modules of all that one of an instruction's outputs depends on within that instruction."""
    nodes = list(link.nodes)
    if value is not None and len(nodes) > 1:
        made = {name for node in nodes for name in node.outputs}
        nodes = graph.upstream([value], stop={name for node in nodes for name in node.inputs} - made)
    return list(dict.fromkeys(node.origin.module for node in layers(nodes) if node.origin.module is not None))


def layers(nodes: tuple[Node, ...] | list[Node]) -> list[Node]:
    """The nodes that speak for a group. Quantizers borrow their neighbours' modules, so they count last."""
    return [node for node in nodes if not is_quantizer(node)] or list(nodes)


def kernel_op(kernel: str) -> str:
    """The operator in a kernel's name: "add.out" for both "native_call_add.out" and "ns::add.out"."""
    return kernel.removeprefix("native_call_").rpartition("::")[2]


def is_copy(step: Step) -> bool:
    return kernel_op(step.kernel or "").partition(".")[0] in COPIES


def names_fit(step: Step, node: Node) -> bool:
    return step.kernel is None or _same_kernel(step.kernel, node.family)


@lru_cache(maxsize=4096)
def _same_kernel(kernel: str, family: str) -> bool:
    ours, theirs = (name.rstrip("_") for name in (family, kernel_op(kernel).partition(".")[0]))
    return _SAME_KERNEL.get(ours, ours) == _SAME_KERNEL.get(theirs, theirs)


def shown(step: Step, graph: Graph, names: Iterable[str]) -> list[str]:
    """Those of `names` that the step's values can include."""
    return [name for name in names if not step.partial or graph.is_loggable(name)]


def shapes_fit(step: Step, node: Node, graph: Graph) -> bool:
    """A kernel logs all its results, or only its last. Those that nothing reads may have any shape."""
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
