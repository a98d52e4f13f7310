"""What an ONNX node should give. The first of these that can say so does:

1. the function that the user registered;
2. one of ours, on torch;
3. onnx.reference, on NumPy;
4. ONNX Runtime's CPU kernel, alone and unoptimised. That is no witness against itself, so such a node is `borrowed`.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from onnx import defs, helper

from inspector.io import limits
from inspector.io.extras import optional_module
from inspector.ir.graph import HALF_TYPES, Node, TorchName, Values, renamed
from inspector.ir.unknown import Unknown, no_reference
from inspector.numerics.arrays import to_numpy, to_torch
from inspector.numerics.metrics import digest
from inspector.numerics.names import dtype_name
from inspector.onnx.arrays import unpacked
from inspector.onnx.nodes import OPSET, UNPACK, attributes, domain_and_type, operands, slots
from inspector.onnx.protos import model_of
from inspector.replay.interpreter import failure, first_unknown, resolve
from inspector.replay.onnx import fused, quantized, recurrent, standard, windows
from inspector.replay.operators import REGISTERED

_OURS = standard.OPERATORS | windows.OPERATORS | recurrent.OPERATORS | quantized.OPERATORS | fused.OPERATORS
_STANDARD_DOMAINS = ("", "ai.onnx.ml")
_READS_FILES = "com.microsoft::EPContext"
_TYPE_BOUND = ("BitCast", "CastLike")  # their result depends on the types of their inputs
_WITH_WIDE_STATISTICS = ("LayerNormalization", "SimplifiedLayerNormalization")

_EVALUATORS: dict[object, Any] = {}
_MOST_EVALUATORS = 10_000

Witness = Callable[[Node, Values], list[Any]]


class OnnxOracle:
    def __init__(self, draws: bool = False) -> None:
        """With `draws`, a random node gives a sample, and not an Unknown."""
        self._draws = draws
        self.borrowed: set[str] = set()  # the names of nodes

    def __call__(self, node: Node, values: Values) -> list[Any]:
        if unknown := first_unknown(node, values):
            return [unknown] * len(node.outputs)
        if not self._draws and _is_random(node, values):
            return [Unknown(f"random: {node.op}", op=node.op, is_arbitrary=True)] * len(node.outputs)
        given, errors = {name: values[name] for name in node.inputs}, []
        if node.op == "TopK" and node.argument("sorted") == 0:
            return failure(node, ValueError("ONNX leaves the order of its results open"))
        if _asked_elements(node, given) * 4 > limits.COMPUTED_BYTES:
            return failure(node, ValueError(f"its result is over the limit of {limits.COMPUTED_BYTES >> 30} GiB"))
        for witness in self._witnesses(node):
            try:
                with torch.no_grad(), np.errstate(all="ignore"):
                    return witness(node, given)
            except windows.UnspecifiedError as error:
                return failure(node, error)
            except Exception as error:  # operators raise every kind, and the next witness may do better
                errors.append(error)
        return failure(node, errors[0]) if errors else [no_reference(node.op)] * len(node.outputs)

    def parameters(self, node: Node) -> dict[str, Any]:
        """The attributes that have a default in the operator's schema."""
        domain, op_type = domain_and_type(node.op)
        if not defs.has(op_type, node.argument(OPSET, 1), domain):
            return {}
        known = defs.get_schema(op_type, node.argument(OPSET), domain).attributes
        defaults = {
            name: helper.get_attribute_value(one.default_value) for name, one in known.items() if one.default_value.name
        }
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in defaults.items()}

    def _witnesses(self, node: Node) -> list[Witness]:
        domain = domain_and_type(node.op)[0]
        if registered := REGISTERED.get(node.op.replace("::", ".")):
            return [lambda node, given: _called(registered, node, given)]
        if node.op == UNPACK:
            return [lambda node, given: [unpacked(*given.values())]]
        witnesses: list[Witness] = [_by_ours] if node.op in _OURS else []
        if domain in _STANDARD_DOMAINS:
            witnesses.append(_by_reference)
        if domain in (*_STANDARD_DOMAINS, "com.microsoft") and node.op != _READS_FILES:
            witnesses.append(self._by_runtime)
        return [_in_float32(witness) for witness in witnesses]

    def _by_runtime(self, node: Node, given: Values) -> list[Any]:
        runtime = optional_module("onnxruntime", "onnxruntime")
        options = runtime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
        model = model_of([node], given, (), node.outputs, {}).SerializeToString()
        results = runtime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, {})
        self.borrowed.add(node.name)
        return [to_torch(result) for result in results]


def _is_random(node: Node, values: Values) -> bool:
    if node.op == "Dropout" and node.info.may_draw:
        _, ratio, training = resolve(operands(node), values)
        return bool(training) and (ratio is None or bool(ratio))
    return node.info.may_draw


def _asked_elements(node: Node, given: Values) -> float:
    """Of the operators that make a tensor of any size from a few numbers."""
    match node.op, resolve(operands(node), given):
        case ("ConstantOfShape", [torch.Tensor() as sizes]) | ("Expand", [_, torch.Tensor() as sizes]):
            return float(sizes.double().prod())
        case "Tile", [torch.Tensor() as tensor, torch.Tensor() as repeats]:
            return tensor.numel() * float(repeats.double().prod())
        case "Range", [torch.Tensor() as start, torch.Tensor() as end, torch.Tensor() as step]:
            return float(((end.double() - start) / step).sum())
    return 0


def _by_ours(node: Node, given: Values) -> list[Any]:
    if node.op in quantized.WIDENING:
        given = {name: _widened_integers(value) for name, value in given.items()}
    function = _OURS[node.op]
    return _called(function, node, given, **({"opset": node.argument(OPSET)} if _takes_opset(function) else {}))


def _by_reference(node: Node, given: Values) -> list[Any]:
    """An evaluator is slow to build, so nodes that differ only in their names and their operands share one."""
    from onnx.reference import ReferenceEvaluator

    nameless, names = _nameless(node)
    given = {names[name]: value for name, value in given.items()}
    feeds = {ref.name: to_numpy(given[ref.name]) for ref in operands(nameless) if ref}
    # What an operator expands to may depend on the types and the shapes of its inputs.
    forms = [(getattr(value, "dtype", None), getattr(value, "shape", None)) for value in feeds.values()]
    tensor_attributes = digest([value for name, value in given.items() if name not in feeds])
    key = node.op, repr(nameless.arguments), nameless.outputs, tensor_attributes, *forms
    if key not in _EVALUATORS:
        if len(_EVALUATORS) > _MOST_EVALUATORS:
            _EVALUATORS.clear()
        _EVALUATORS[key] = ReferenceEvaluator(model_of([nameless], given, feeds, nameless.outputs, {}))
    return [to_torch(result) for result in _EVALUATORS[key].run(None, feeds)]


@lru_cache(_MOST_EVALUATORS)
def _nameless(node: Node) -> tuple[Node, dict[str, str]]:
    """The node with its values numbered, and the new names of its inputs."""
    if node.op == "RoiAlign" and node.argument(OPSET) < 16:  # the reference knows only the later default
        own = (argument for argument in node.arguments if argument[0] != OPSET)
        node = replace(node, arguments=(*own, (OPSET, 16), ("coordinate_transformation_mode", "output_half_pixel")))
    names = {name: f"in{index}" for index, name in enumerate(node.inputs)}
    nameless = replace(renamed(node, names), name=node.op, outputs=tuple(f"out{slot}" for slot in slots(node)))
    return nameless, names


@cache
def _takes_opset(function: Callable[..., Any]) -> bool:
    return "opset" in inspect.signature(function).parameters


def _called(function: Callable[..., Any], node: Node, given: Values, **more: Any) -> list[Any]:
    named = {name: resolve(value, given) for name, value in attributes(node).items()}
    result = function(*resolve(operands(node), given), **named, **more)
    results = list(result) if isinstance(result, list | tuple) else [result]
    return [results[slot] for slot in slots(node)]


def _widened_integers(value: Any) -> Any:
    is_narrow = isinstance(value, np.ndarray) and "int" in value.dtype.name
    return torch.from_numpy(value.astype(np.int8)) if is_narrow else value


def _in_float32(witness: Witness) -> Witness:
    """Half types are computed in float32 and rounded once, as torch does. NumPy would round at every step."""

    def is_half(value: Any) -> bool:
        return torch.is_tensor(value) and dtype_name(value.dtype) in HALF_TYPES

    def widened(node: Node, given: Values) -> list[Any]:
        names_a_type = node.op in _TYPE_BOUND or any(isinstance(value, TorchName) for _, value in node.arguments)
        if node.info.is_exact or names_a_type or not any(map(is_half, given.values())):
            return witness(node, given)
        results = witness(node, {name: value.float() if is_half(value) else value for name, value in given.items()})
        floats = (one for one in given.values() if is_half(one) or getattr(one, "dtype", None) == torch.float32)
        dtype = next(floats).dtype  # the results have that of the first
        count = 1 if node.op in _WITH_WIDE_STATISTICS else len(results)
        narrowed = [one.to(dtype) if getattr(one, "dtype", None) == torch.float32 else one for one in results[:count]]
        return narrowed + results[count:]

    return widened
