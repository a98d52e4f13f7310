"""Quantizes a program as its target would, and runs that in PyTorch with a switch on each quantizer."""

from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from inspector.backends.xnnpack import rounded_by_row
from inspector.quantization.recipe_code import DYNAMIC_SCALES, HISTOGRAMS, PER_CHANNEL, RECALIBRATE, SIXTEEN_BITS
from inspector.targets.calls import Call
from inspector.targets.quantizing import QuantizingTarget, calibrate, pt2e

_ANNOTATION = "quantization_annotation"


class Simulation:
    def __init__(self, program: ExportedProgram, target: QuantizingTarget, scales_each_row: bool) -> None:
        prepared = pt2e().prepare_pt2e(program.module(check_guards=False), target.quantizer)
        calibrate(prepared, program, target.calibration)
        observers = {type(module).__name__ for module in prepared.modules()}
        self._module: fx.GraphModule = pt2e().convert_pt2e(prepared, fold_quantize=False)
        own = set(program.graph_signature.buffers)
        self._buffers = [(buffer, buffer.clone()) for name, buffer in self._module.named_buffers() if name in own]
        self._scales_each_row = scales_each_row
        self._in_float = frozenset[str]()
        self.added_bytes: dict[str, int] = {}  # by each module that is quantized, what it grows by in float
        self.open_changes: set[str] = set()  # those that would alter the recipe
        self._add_switches()
        if SIXTEEN_BITS in self.open_changes:
            self.open_changes.add(RECALIBRATE if "HistogramObserver" in observers else HISTOGRAMS)

    def restart(self, in_float: frozenset[str] = frozenset()) -> None:
        """With these modules in float, and with the state that the model ships with."""
        self._in_float = in_float
        for buffer, value in self._buffers:
            buffer.copy_(value)

    def results(self, call: Call) -> list[torch.Tensor]:
        return [result.clone() for result in tree_leaves(call.copy().unpacked().of(self._module))]

    def _add_switches(self) -> None:
        """PT2E has given each reader a dequantize node of its own."""
        graph = self._module.graph
        switches = {node: self._switch(node, source) for node in graph.nodes if (source := _source_of(node))}
        for index, (node, switch) in enumerate(switches.items()):
            self._module.add_module(name := f"switch_{index}", switch)
            node.args, node.kwargs = (_source_of(node),), {}
            node.op, node.target = "call_module", name
        graph.eliminate_dead_code()
        self._module.recompile()

    def _switch(self, node: fx.Node, source: fx.Node) -> torch.nn.Module:
        is_weight = source.op == "get_attr" and all(buffer is not self._value(source) for buffer, _ in self._buffers)
        is_dynamic = not is_weight and any(one.op != "get_attr" for one in node.all_input_nodes[1:])
        owners = _owners(node, source)
        self.added_bytes |= {owner: self.added_bytes.get(owner, 0) for owner in sorted(owners)}
        rounded = _rounding(node, source, self._module)
        if is_weight:
            weight = self._value(source)
            for owner in owners:
                self.added_bytes[owner] += weight.numel() * (weight.itemsize - 1)
            if weight.ndim > 1 and _is_named(node, "dequantize_per_tensor"):
                self.open_changes.add(PER_CHANNEL)
            rounded = cache(rounded)
        elif not is_dynamic:
            self.open_changes |= {DYNAMIC_SCALES} if torch.int16 in node.args else {DYNAMIC_SCALES, SIXTEEN_BITS}
        elif self._scales_each_row and _is_named(node, "dequantize_per_tensor"):
            is_linear = all(_is_named(user, "linear") for user in node.users)
            rounded = partial(rounded_by_row, row="last" if is_linear else "item")
        return _Switch(lambda value: value if owners <= self._in_float else rounded(value))

    def _value(self, attribute: fx.Node) -> Any:
        return attrgetter(str(attribute.target))(self._module)


class _Switch(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function


def _rounding(last: fx.Node, source: fx.Node, module: fx.GraphModule) -> Any:
    """Returns what the nodes from `source` to `last` compute, as they are now."""
    graph = fx.Graph()
    copies = {source: graph.placeholder("value")}

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    graph.output(copied(last))
    return fx.GraphModule(module, graph)


def _owners(dequantizer: fx.Node, source: fx.Node) -> frozenset[str]:
    """The modules that need a value rounded: those that read it as integers, and the one that makes it so."""
    readers = [user for user in dequantizer.users if _has_own_spec(user)]
    while _shares_its_spec(source) and (earlier := _source_of(source.all_input_nodes[0])):
        source = earlier
    makers = [source] if source.op == "call_function" and _output_spec(source) else []
    owners = [*readers, *makers] or list(dequantizer.users)
    return frozenset(_module_of(node) for node in owners)


def _has_own_spec(node: fx.Node) -> bool:
    specs = getattr(node.meta.get(_ANNOTATION), "input_qspec_map", None) or {}
    return any(spec is not None and not hasattr(spec, "edge_or_node") for spec in specs.values())


def _output_spec(node: fx.Node) -> Any:
    return getattr(node.meta.get(_ANNOTATION), "output_qspec", None)


def _shares_its_spec(node: fx.Node) -> bool:
    """As a reshape does, which is quantized only because its operand is."""
    return hasattr(_output_spec(node), "edge_or_node") and not _has_own_spec(node)


def _source_of(node: fx.Node) -> fx.Node | None:
    """The float value that a dequantize node gives again. None for another node, or for stored integers."""
    if not (_is_named(node, "dequantize") and _is_named(node.all_input_nodes[0], "quantize")):
        return None
    return node.all_input_nodes[0].all_input_nodes[0]


def _module_of(node: fx.Node) -> str:
    paths: list[str] = [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]
    return paths[-1]


def _is_named(node: fx.Node, start: str) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "").startswith(start)
