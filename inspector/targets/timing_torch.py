"""Times each operator of an exported program as PyTorch runs it."""

import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from inspector.aten.origins import NO_MODULE, source_line
from inspector.comparing.transfers import synchronize
from inspector.ir.graph import TensorSpec
from inspector.numerics.names import dtype_name
from inspector.runtimes.captures.operator_times import OperatorTimes
from inspector.targets.runner import RunAgain, Runner


@dataclass(frozen=True)
class TimedRunner(Runner):
    module: fx.GraphModule
    on_device: Callable[[Callable[..., Any]], Callable[..., Any]]  # has a function take its inputs from the host

    def operator_times(self, run_again: RunAgain) -> OperatorTimes | None:
        stopwatch = _Stopwatch(self.module)
        if not run_again(self.on_device(stopwatch.timed_run)):
            return None
        items = [_item(node) | {"backend": self.backend} for node in self.module.graph.nodes if _is_operator(node)]
        return OperatorTimes.in_sequence(items, stopwatch.durations)


class _Stopwatch(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.durations: list[list[int]] = []  # in nanoseconds, by run and operator

    def timed_run(self, *arguments: Any, **keywords: Any) -> Any:
        self.durations.append([])
        return self.run(*tree_leaves((arguments, keywords)), enable_io_processing=False)

    def run_node(self, node: fx.Node) -> Any:
        if not _is_operator(node):
            return super().run_node(node)
        arguments, keywords = self.fetch_args_kwargs_from_env(node)
        start = time.perf_counter_ns()
        result = self.call_function(node.target, arguments, keywords)
        if torch.accelerator.is_available():
            synchronize([leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)])
        self.durations[-1].append(time.perf_counter_ns() - start)
        return result


def _is_operator(node: fx.Node) -> bool:
    has_tensors = any(map(torch.is_tensor, tree_leaves(node.meta.get("val"))))
    return node.op == "call_function" and node.target is not operator.getitem and has_tensors


def _item(node: fx.Node) -> dict[str, Any]:
    module, _ = [(None, None), *node.meta.get("nn_module_stack", {}).values()][-1]
    module = None if module and module.startswith(NO_MODULE) else module
    source, _ = source_line(node.meta.get("stack_trace") or "")
    value = next(leaf for leaf in tree_leaves(node.meta["val"]) if torch.is_tensor(leaf))
    shape = TensorSpec(dtype_name(value.dtype), tuple(size if type(size) is int else str(size) for size in value.shape))
    op = str(node.target) if hasattr(node.target, "_schema") else getattr(node.target, "__name__", node.name)
    return {"name": node.name, "node": node.name, "op": op, "source": source, "shape": str(shape)} | dict.fromkeys(
        ("module", "within"), module
    )
