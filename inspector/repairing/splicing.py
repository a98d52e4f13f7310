"""Gives a quantized or float16 .onnx file some layers of its float file back, whatever tool made it."""

from collections.abc import Iterator

import torch

from inspector.accuracy.judging.masks import masked_values, without_mask
from inspector.ir.change import Change, Fix, Point
from inspector.ir.graph import HALF_TYPES, outside_inputs
from inspector.numerics.names import FLOAT16_MAX
from inspector.onnx.types import NUMBERS
from inspector.quantization.recipe_code import KEEP_FLOAT
from inspector.quantization.twins import Swap, Twins
from inspector.quantization.two_files import TwoFiles
from inspector.repairing.bench import Bench, Search, Trial
from inspector.repairing.bugs import work_round_bugs
from inspector.repairing.model_file import RepairableFile
from inspector.repairing.range_watch import HEADROOM

_FLOAT = "float/"  # before the names of what comes from the float file
_SPLICE = """\
def reads(node):
    bodies = [body for one in node.attribute for body in (one.g, *one.graphs)]
    inner = [name for body in bodies for other in body.node for name in reads(other)]
    return [*node.input, *inner, *(value.name for body in bodies for value in body.output)]
nodes = [*model.graph.node, *float_nodes, *bridges]
makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}  # the last one counts
pending, before = [makers[value.name] for value in model.graph.output if value.name in makers], {}
while pending:
    if (index := pending.pop()) not in before:
        before[index] = [makers[name] for name in reads(nodes[index]) if name in makers]
        pending += before[index]
nodes = onnx.GraphProto(node=[nodes[index] for index in graphlib.TopologicalSorter(before).static_order()]).node
del model.graph.node[:], model.graph.value_info[:]
model.graph.node.extend(nodes)
needed = {name for node in nodes for name in reads(node)}
needed |= {value.name for value in (*model.graph.input, *model.graph.output)}
for index, weight in reversed(list(enumerate(model.graph.initializer))):
    if weight.name not in needed:
        del model.graph.initializer[index]
for weight in float_model.graph.initializer:
    if f"float/{weight.name}" in needed:
        model.graph.initializer.add().CopyFrom(weight)
        model.graph.initializer[-1].name = "float/" + weight.name"""


class SplicingSearch(Search):
    def __init__(self, bench: Bench, file: RepairableFile, files: TwoFiles) -> None:
        self._bench, self._file, self._files, self._twins = bench, file, files, files.twins

    def run(self) -> None:
        bench, cramped = self._bench, self._without_headroom(self._bench.seen)
        for trial in bench.trials.values():
            trial.objection = _objection(trial, cramped)
        start = work_round_bugs(bench, bench.baseline) if bench.baseline.failure else bench.baseline
        if start.failure or bench.will_do(start):
            return

        def loss(layers: frozenset[str], runs: list[int]) -> float:
            return bench.quick_loss(self._fix(start.fix, {*cramped, *layers}), runs)

        sizes = {layer: self._files.added_bytes(layer) for layer in self._files.layers if layer not in cramped}
        if layers := {*cramped, *bench.layer_choice(sizes, loss).layers(bench.aim)}:
            bench.trial(self._fix(start.fix, layers))

    def objection(self, trial: Trial, runs: list[int]) -> str | None:
        return _objection(trial, self._without_headroom(runs))

    def _without_headroom(self, runs: list[int]) -> list[str]:
        """The float16 layers that take or make a value that is too near the end of that type."""
        twins, layers = self._twins, self._files.layers
        narrow = {layer: swaps for layer, swaps in layers.items() if swaps[-1].kind == HALF_TYPES[0]}
        too_large: set[str] = set()
        for run in runs if narrow else ():
            values = twins.run(self._files.float_inputs(run), ())
            masked = masked_values(twins.floating.graph, values)
            floats = {name: one for name, one in values.items() if torch.is_tensor(one) and one.is_floating_point()}
            for name, value in floats.items():
                sizes = (without_mask(value) if name in masked else value).nan_to_num(0, 0, 0).abs()
                if (sizes > FLOAT16_MAX / HEADROOM).any() and not (name in masked and value.amax() <= 0):
                    too_large.add(name)
        return [
            layer
            for layer, swaps in narrow.items()
            if any(not too_large.isdisjoint((swap.value, *swap.main.inputs)) for swap in swaps)
        ]

    def _fix(self, start: Fix, chosen: set[str]) -> Fix:
        layers = [layer for layer in self._files.layers if layer in chosen]
        if not layers:
            return start
        swaps = [swap for layer in layers for swap in self._files.layers[layer]]
        bridges = "".join(f"    {bridge},\n" for bridge in _bridges(self._twins, swaps))
        code = f"""\
# After model = onnx.load(...) and float_model = onnx.load(...), take these layers from the float model:
{"".join(f"#   {layer!r}{chr(10)}" for layer in layers)}import graphlib
import onnx
from onnx.helper import make_node
{self._in_one_opset()}float_nodes = onnx.GraphProto(node=float_model.graph.node).node  # copies
for node in float_nodes:
    node.name = node.name and f"float/{{node.name}}"
    node.input[:] = [name and f"float/{{name}}" for name in node.input]
    node.output[:] = [name and f"float/{{name}}" for name in node.output]
bridges = [  # where values pass between the two models
{bridges}]
{_SPLICE}"""
        return start.plus(Change(KEEP_FLOAT, Point.MODEL, code, tuple(layers)))

    def _in_one_opset(self) -> str:
        """A quantizer may have raised it, and an operator's attribute may be an input in the later one."""
        models = self._file.content(Fix()), self._files.float_file.content
        own, other = ({entry.domain: entry.version for entry in model.opset_import}.get("") for model in models)
        return "" if own == other else f"float_model = onnx.version_converter.convert_version(float_model, {own})\n"


def _objection(trial: Trial, cramped: list[str]) -> str | None:
    narrow = [layer for layer in cramped if layer not in trial.fix.layers]
    return f"under {HEADROOM}x headroom in {narrow[0]}" if narrow else None


def _bridges(twins: Twins, swaps: list[Swap]) -> Iterator[str]:
    """Each is the source of a node. Those that nothing reads are dropped with the rest."""
    floating, shared = twins.floating.graph, set(twins.sources.values())
    taken = {swap.value for swap in swaps}
    # What only passes such a value on, or reads it in float, must not get it through a quantizer or a cast.
    for value in dict.fromkeys(twins.sources.values()):
        if value in floating.producers and value not in twins.swaps:
            reads = shared.intersection(outside_inputs(floating.upstream([value], stop=shared - {value})))
            is_rounded = any(name in taken and twins.is_rounded(name) for name in reads)
            taken |= {value} if is_rounded else set()
    forms: dict[str, list[str]] = {}
    for name, value in twins.sources.items():
        forms.setdefault(value, []).append(name)
    needed = set(outside_inputs(floating.upstream(sorted(taken), stop=shared - taken)))
    for value, names in forms.items():
        if value in taken:
            yield from (_bridge(twins, name, _FLOAT + value, name, "QuantizeLinear") for name in names)
        elif value in needed:
            yield _bridge(twins, names[0], names[0], _FLOAT + value, "DequantizeLinear")


def _bridge(twins: Twins, form: str, given: str, made: str, rounding: str) -> str:
    """`form` is the narrow file's name for the value."""
    if twins.grid(form):
        stem = form.removesuffix("_quantized")
        return f"make_node({rounding!r}, {[given, f'{stem}_scale', f'{stem}_zero_point']!r}, [{made!r}])"
    types = twins.narrow.graph.specs[form].dtype, twins.floating.graph.specs[twins.sources[form]].dtype
    if types[0] == types[1]:
        return f"make_node('Identity', [{given!r}], [{made!r}])"
    return f"make_node('Cast', [{given!r}], [{made!r}], to={NUMBERS[types[made != form]]})"
