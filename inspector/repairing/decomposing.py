"""Code that replaces a faulty operator by simpler ones, which any target then runs with other kernels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from inspector.ir.change import Change, Fault, Fix, Point
from inspector.ir.graph import Graph
from inspector.models.torch.graph import read_graph
from inspector.render.text import counted, short_op

_MOST_LEVELS = 3  # attention becomes a fused kernel, that a safe softmax, and that a plain one


def decompositions(program: ExportedProgram, faults: list[Fault]) -> Iterator[Change]:
    """Each goes one level deeper. An operator is replaced wherever the model has it."""
    modules = {module for fault in faults for module in fault.modules[:1]}
    named = {fault.node for fault in faults}
    faulty = {node.op for node in read_graph(program).nodes if node.name in named}
    chosen: set[str] = set()
    current, known = program, _operators(program, modules) - faulty if faulty else set()
    for _ in range(_MOST_LEVELS):
        found = _operators(current, modules)
        if not (new := {name for name in found - known if _can_be_decomposed(name)}):
            return
        chosen |= new
        known |= found
        change = _decomposing(sorted(chosen), tuple(sorted(modules)))
        try:
            current = Fix((change,)).run(Point.PROGRAM, program=program)["program"]
        except Exception:  # tracing raises every kind, and a deeper level would too
            return
        yield change


def inlined_functions(graph: Graph, faults: list[Fault]) -> Iterator[Change]:
    """ONNX defines some of its operators as functions of others."""
    from onnx import defs

    nodes = [graph.by_name[fault.node] for fault in faults if fault.node in graph.by_name]
    schemas: list[Any] = [defs.get_schema(op) for op in sorted({node.op for node in nodes}) if defs.has(op)]
    if operators := [("", one.name) for one in schemas if one.has_function or one.has_context_dependent_function]:
        code = f"""\
# After model = onnx.load(...), write these operators out as simpler ones.
import onnx.inliner
model = onnx.shape_inference.infer_shapes(model)
model = onnx.inliner.inline_selected_functions(model, {operators!r}, inline_schema_functions=True)"""
        yield Change(
            f"{' and '.join(name for _, name in operators)} decomposed",
            Point.MODEL,
            code,
            tuple(node.name for node in nodes),
        )


def _decomposing(operators: list[str], modules: tuple[str, ...]) -> Change:
    listed = "".join(f"    torch.ops.{name},\n" for name in operators)
    code = f"""\
# After program = torch.export.export(...), write these operators out as simpler ones.
import torch
from torch._decomp import decomposition_table
table = {{**decomposition_table, **torch.export.default_decompositions()}}
operators = [
{listed}]
program = program.run_decompositions({{operator: table[operator] for operator in operators}})"""
    name = short_op(operators[0]) if len(operators) == 1 else counted(len(operators), "operator")
    return Change(f"{name} decomposed", Point.PROGRAM, code, modules)


def _operators(program: ExportedProgram, modules: set[str]) -> set[str]:
    nodes = (node for node in read_graph(program).nodes if node.origin.module in modules)
    return {node.op for node in nodes if node.op.startswith("aten.") and not node.info.only_moves}


def _can_be_decomposed(name: str) -> bool:
    from torch._decomp import decomposition_table

    _, packet, overload = name.split(".")
    operator: Any = getattr(getattr(torch.ops.aten, packet), overload)
    is_primitive = torch.Tag.pointwise in operator.tags and torch.Tag.core in operator.tags
    return not is_primitive and (operator in decomposition_table or operator in torch.export.default_decompositions())
