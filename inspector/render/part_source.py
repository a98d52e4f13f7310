"""A part of a PyTorch model as the source of a module. Text from a graph enters the code only through repr()."""

import keyword
import math
import re
from typing import Any

import torch

from inspector.ir.graph import Node, Ref, TorchName, Values
from inspector.ir.part import Part

_MODULE = """\
class Part(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name, tensor in weights.items():
            self.register_buffer(name, tensor.clone())

    def forward({parameters}):
{body}
        return {outputs}
"""


class UnwritableError(Exception):
    """The part has something that we cannot write out, such as a loop."""


def part_source(part: Part) -> tuple[str, Values]:
    """The class `Part`, and the weights that it is built from."""
    names = _Names(part)
    parameters = ", ".join(["self", *map(names.of, part.inputs)])
    body = "\n".join(f"        {_statement(node, names)}" for node in part.nodes)
    outputs = f"[{', '.join(map(names.of, part.outputs))}]"
    return _MODULE.format(parameters=parameters, body=body, outputs=outputs), names.weights


class _Names:
    """How the code spells each value."""

    def __init__(self, part: Part) -> None:
        self._part, self._variables = part, dict[str, str]()
        self.weights: Values = {}

    def of(self, name: str) -> str:
        value = self._part.values.get(name)
        if isinstance(value, int | float):  # a size
            return _number(value)
        if name not in self._variables:
            variable = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
            while keyword.iskeyword(variable) or variable in ("self", "torch", *self._variables.values()):
                variable += "_"
            self._variables[name] = variable
        if name in self._part.values and name not in self._part.inputs:
            self.weights[self._variables[name]] = value
            return f"self.{self._variables[name]}"
        return self._variables[name]


def _statement(node: Node, names: _Names) -> str:
    targets = ", ".join(map(names.of, node.outputs))
    if node.implicit:
        return f"{targets} = {names.of(node.inputs[0])}"
    schema = _schema(node.op)
    if schema is None or node.mutates:
        raise UnwritableError(node.op)
    given, listed = dict(node.arguments), []
    is_positional = True
    for parameter in schema.arguments:
        is_positional = is_positional and parameter.name in given and not parameter.kwarg_only
        if parameter.name in given:
            value = _literal(given[parameter.name], names)
            listed.append(value if is_positional else f"{parameter.name}={value}")
    return f"{targets}{', *_' * node.packed} = torch.ops.{node.op}({', '.join(listed)})"


def _schema(op: str) -> Any:
    found: Any = torch.ops
    for name in op.split(".") if re.fullmatch(r"\w+\.\w+\.\w+", op, re.ASCII) else ["none"]:
        found = getattr(found, name, None)
    return vars(found).get("_schema") if isinstance(found, torch._ops.OpOverload) else None  # noqa: SLF001


def _literal(value: Any, names: _Names) -> str:
    match value:
        case Ref(name):
            return names.of(name)
        case TorchName(name) if name.isidentifier():
            return f"torch.{name}"
        case list():
            return f"[{', '.join(_literal(item, names) for item in value)}]"
        case int() | float():
            return _number(value)
        case str() | complex() | None:
            return repr(value)
    raise UnwritableError(repr(value))


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"float({str(value)!r})"
