"""Checks the JSON of a .pt2 file, so that torch can build a program from it without running any of it as code.

torch trusts this JSON. It evaluates sizes with sympy, finds operators by attribute lookup, imports the modules that
containers name, and pastes names and keys into the source that it generates. So every value must have the type that
torch's schema declares, and every string must pass the rule for its field. A field without a rule is refused.
"""

import ast
import dataclasses
import json
import keyword
import re
import typing
import unicodedata
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
from torch._export.serde import schema
from torch._export.serde.union import _Union

from inspector.io import limits


class RefusedError(Exception):
    """What is not known to be plain data. The message completes "cannot be opened safely, because"."""


def quoted(value: Any) -> str:
    """A value from the file, escaped and shortened for a message."""
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:120]}…"


def checked_program(content: dict[str, Any]) -> schema.ExportedProgram:
    """The program in torch's own records, less what is not needed to run it."""
    module = content["graph_module"]
    root, *submodules = module["module_call_graph"]
    # Only torch.export.unflatten reads the signatures of submodules.
    calls = [root, *({"fqn": entry["fqn"]} for entry in submodules)]
    module = module | {"module_call_graph": calls, "metadata": {}, "treespec_namedtuple_fields": {}}
    # The guards are Python source. torch still checks the inputs' sizes against their ranges without them.
    content = content | {"graph_module": module, "guards_code": []}
    program: schema.ExportedProgram = _checked(schema.ExportedProgram, content, "program")
    for count, node in enumerate(_nodes(program.graph_module.graph), start=1):
        if count > limits.NODES:
            raise RefusedError(f"it has over the limit of {limits.NODES:,} nodes")
        _check_call(node)
    return program


def check_tensor_paths(program: schema.ExportedProgram, paths: list[str]) -> None:
    """Refuses a path that would lead to one of Python's or torch's objects, and not to the tensor stored under it."""
    nodes = program.graph_module.graph.nodes
    subgraphs = {given.arg.as_graph.name for node in nodes for given in node.inputs if given.arg.type == "as_graph"}
    taken = {*map(_path, paths), *subgraphs}
    for path in paths:
        parts = path.split(".")
        if parts[0] in subgraphs or any(".".join(parts[:end]) in taken for end in range(1, len(parts))):
            raise RefusedError(f"the path {quoted(path)} leads into another tensor or a graph")


# Types


def _checked(kind: Any, value: Any, field: str) -> Any:
    """`value` as the `kind` that the schema declares. torch's own conversion lets a string pass for a number."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in members:
        return None if value is None else _checked(members[0], value, field)
    if origin is list and isinstance(value, list):
        return [_checked(members[0], item, field) for item in value]
    if origin is dict and isinstance(value, dict):
        return {_checked(str, key, field): _checked(members[1], item, field) for key, item in value.items()}
    # torch would build a graph from a signature too, and _nodes looks only among the arguments of calls.
    if kind is schema.Argument and field != "NamedArgument.arg" and any(tag in value for tag in _CALLABLE):
        raise RefusedError(f"it has a graph or an operator in its {field}")
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value)
    if kind is str and isinstance(value, str):
        if field not in _STRING_RULES:
            raise RefusedError(f"it has a {field}, which is not known to be plain data")
        return _STRING_RULES[field](value)
    if kind is float and (isinstance(value, int | float) or value in ("Infinity", "-Infinity", "NaN")):
        return float(value)
    if kind in (int, bool) and isinstance(value, kind):
        return value
    if origin is None and issubclass(kind, IntEnum):
        return kind(value)
    raise TypeError(f"{field} has the wrong type")


def _record(kind: Any, content: dict[str, Any]) -> Any:
    if kind is schema.CustomObjArgument:
        raise RefusedError("it uses a custom object")
    if kind is schema.Node:
        content = _with_inert_notes(content)
    fields = {
        name: _checked(declared, content[name], f"{kind.__name__}.{name}")
        for name, declared in _field_types(kind).items()
        if name in content
    }
    return kind.create(**fields) if issubclass(kind, _Union) else kind(**fields)


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, vars(schema))


# Names and text

# Generated source needs these, and an argument of the same name would hide them.
_RESERVED = ("self", "torch", "getattr", "pytree", "fx_pytree")
# A program's module gets these after it is made.
_LATE_ATTRIBUTES = ("_guards_fn", "_in_spec", "_out_spec", "range_constraints", "validate_inputs")


def _word(text: str) -> str:
    """An identifier, or nothing. Python reads some letters as others, so only their normal forms count."""
    if text and not (text.isidentifier() and unicodedata.is_normalized("NFKC", text)):
        raise RefusedError(f"the name {quoted(text)} is not an identifier")
    return text


def _variable(text: str) -> str:
    if keyword.iskeyword(text) or text in _RESERVED:
        raise RefusedError(f"the name {quoted(text)} is reserved")
    return _word(text)


def _stays_in_quotes(text: str, quotes: str = "'\"") -> bool:
    return text.isprintable() and not any(character in text for character in f"{quotes}\\")


def _literal(text: str) -> str:
    """Text that torch or a compiler puts between quotes without escaping it."""
    if not _stays_in_quotes(text):
        raise RefusedError(f"the text {quoted(text)} has quotes, backslashes or control characters")
    return text


def _label(text: str, quotes: str = '"') -> str:
    """Text that only people read, so it can lose the characters that would end a string or a comment."""
    if _stays_in_quotes(text, quotes):
        return text
    return "".join(character if _stays_in_quotes(character, quotes) else " " for character in text)


def _path(text: str) -> str:
    """A tensor's place in the model. torch.fx writes a part that is no identifier as getattr(module, "part")."""
    parts = text.split(".")
    if not _stays_in_quotes(text, '"') or not all(parts):
        raise RefusedError(f"the path {quoted(text)} has quotes, backslashes, control characters or an empty part")
    of_root, of_module = _attributes()
    names = [unicodedata.normalize("NFKC", part) for part in parts]
    if names[0] in of_root or of_module.intersection(names):
        raise RefusedError(f"the path {quoted(text)} names an attribute of torch's own")
    return text


@cache
def _attributes() -> tuple[frozenset[str], frozenset[str]]:
    """Those of a program's module, and those of any module below it."""
    module = torch.nn.Module()
    root = torch.fx.GraphModule(module, torch.fx.Graph())
    return frozenset([*dir(root), *_LATE_ATTRIBUTES]), frozenset(dir(module))


def _with_inert_notes(node: dict[str, Any]) -> dict[str, Any]:
    """Keeps where a node came from. torch resolves the rest of its metadata to objects, or hands it to compilers."""
    stored = node["metadata"]
    metadata = {key: _label(stored[key]) for key in ("nn_module_stack", "torch_fn") if key in stored}
    if "stack_trace" in stored:
        trace = stored["stack_trace"].replace('"""', "'''")
        metadata["stack_trace"] = "\n".join(
            line if line.isprintable() else _label(line, quotes="") for line in trace.split("\n")
        )
    inputs = []
    for given in node["inputs"]:
        # Inductor pastes an assertion's message into C++, and torch's own messages have quotes.
        if given["name"] == "assert_msg":
            given = given | {"arg": {"as_string": _label(given["arg"]["as_string"], quotes="'\"")}}
        inputs.append(given)
    return node | {"metadata": metadata, "inputs": inputs}


# Operators

_NAMESPACES = ("aten", "prims", "quantized_decomposed")
_TORCHAO = ("choose_qparams_affine", "quantize_affine", "dequantize_affine")
# These touch files, the terminal or global state.
_REFUSED = ("from_file", "_print", "_cufft", "set_", "_foobar", "_backward")

_ARITHMETIC = "add sub mul floordiv truediv mod pow neg pos abs and_ or_ not_ lshift rshift eq ne lt le gt ge"
_VMAP = "torch._functorch.predispatch"

# All that may be called beside tensor operators, with the places where each takes a graph, an operator or text.
# Those places are fixed because a wrapper calls whatever it finds there, and arithmetic on text can make any text.
_FUNCTIONS: dict[str, dict[int, str]] = {
    **{f"_operator.{name}": {} for name in _ARITHMETIC.split()},
    **{f"math.{name}": {} for name in ("ceil", "floor", "trunc")},
    **{f"torch.sym_{name}": {} for name in ("int", "float", "ite", "max", "min", "not", "sqrt", "sum")},
    "torch._sym_sqrt": {},
    "torch.fx.experimental.symbolic_shapes.cast_symbool_to_symint_guardless": {},
    "torch.ops.higher_order.cond": {1: "as_graph", 2: "as_graph"},
    "torch.ops.higher_order.while_loop": {0: "as_graph", 1: "as_graph"},
    "torch.ops.higher_order.map_impl": {0: "as_graph"},
    "torch.ops.higher_order.scan": {0: "as_graph"},
    "torch.ops.higher_order.associative_scan": {0: "as_graph"},
    "torch.ops.higher_order.wrap_with_set_grad_enabled": {1: "as_graph"},
    "torch.ops.higher_order.wrap_with_autocast": {0: "as_string", 4: "as_graph"},
    "torch.ops.higher_order.out_dtype": {0: "as_operator"},
    # Transformers makes attention masks with vmap.
    f"{_VMAP}.lazy_load_decompositions": {},
    f"{_VMAP}._vmap_increment_nesting": {1: "as_string"},
    f"{_VMAP}._vmap_decrement_nesting": {},
    f"{_VMAP}._add_batch_dim": {},
    f"{_VMAP}._remove_batch_dim": {},
}
_TEXT = ("as_string", "as_strings")
_CALLABLE = ("as_graph", "as_operator")


def _target(text: str) -> str:
    return text if text in _FUNCTIONS else _tensor_operator(text)


def _tensor_operator(text: str) -> str:
    if match := re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", text, re.ASCII):
        namespace, name, overload = match.groups()
        is_listed = namespace in _NAMESPACES or (namespace == "torchao" and name in _TORCHAO)
        if is_listed and not name.startswith(_REFUSED) and _is_dispatched(f"{namespace}::{name}", overload):
            return text
    raise RefusedError(f"it calls {quoted(text)}, which is not among the operators known to be safe")


def _is_dispatched(name: str, overload: str) -> bool:
    """torch.ops also holds TorchScript's built-ins, such as save. Only the dispatcher's operators count."""
    try:
        torch._C._dispatch_find_schema_or_throw(name, "" if overload == "default" else overload)  # noqa: SLF001
    except RuntimeError:
        return False
    return True


def _nodes(graph: schema.Graph, depth: int = 0) -> Iterator[schema.Node]:
    if depth > limits.NESTING:
        raise RefusedError(f"it nests graphs beyond the limit of {limits.NESTING} levels")
    for node in graph.nodes:
        yield node
        for given in node.inputs:
            if given.arg.type == "as_graph":
                yield from _nodes(given.arg.as_graph.graph, depth + 1)


def _check_call(node: schema.Node) -> None:
    places = _FUNCTIONS.get(node.target, {})
    restricted = _CALLABLE + _TEXT if node.target in _FUNCTIONS else _CALLABLE
    kinds = [str(given.arg.type) for given in node.inputs]
    found = {place: kind for place, kind in enumerate(kinds) if kind in restricted}
    # A keyword among the first arguments would move the later ones to other places.
    leading = node.inputs[: max(places, default=-1) + 1]
    in_order = all(not given.name or given.kind == schema.ArgumentKind.POSITIONAL for given in leading)
    if found != places or not in_order:
        raise RefusedError(f"it calls {node.target} with arguments of the wrong kinds")


# Sizes

_SYMBOL = re.compile(r"[a-z]{1,3}[0-9]{1,7}")
_DECIMAL = re.compile(r"-?[0-9]{1,40}(\.[0-9]{0,40})?(e[-+]?[0-9]{1,3})?")
_SIZE_CONSTANTS = ("true", "false", "oo", "int_oo", "nan")
_POWERS = ("Pow", "PowByNatural", "LShift", "RShift")
_MOST_POWER = 64  # sympy works out powers exactly, and a size has 64 bits
_SIZE_FUNCTIONS = re.compile(
    "Integer|Rational|Add|Mul|Max|Min|Abs|floor|ceiling|Identity|Mod|PythonMod|ModularIndexing"
    "|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|(Floor|Ceil|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|FloatPow"
    "|Equality|Unequality|(Strict)?(Less|Greater)Than|And|Or|Not|Where|Piecewise|ExprCondPair"
    "|IsNonOverlappingAndDenseIndicator|BitwiseFn_bitwise_(and|or|xor)|OpaqueUnaryFn_(sqrt|exp|log|log2)"
)


def _size(text: str) -> str:
    """An expression as sympy.srepr writes it. sympy gets it as it was parsed here, so both read the same thing."""
    tree = ast.parse(text, mode="eval").body
    if not _is_arithmetic(tree):
        raise RefusedError(f"the size {quoted(text)} is not plain arithmetic within the limits")
    return ast.unparse(tree)


def _is_arithmetic(tree: ast.expr, power: int = 1) -> bool:
    """`power` is what the enclosing expressions raise this one to. sympy evaluates any string that a function gets."""
    match tree:
        case ast.Constant(int(number)):
            return number.bit_length() <= 64
        case ast.Name(name):
            return name in _SIZE_CONSTANTS
        case ast.UnaryOp(ast.USub(), operand):
            return _is_arithmetic(operand, power)
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], assumptions):
            are_flags = all(re.fullmatch(r"[a-z_]+=(True|False)", ast.unparse(given)) for given in assumptions)
            return are_flags and bool(_SYMBOL.fullmatch(name))
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))], [ast.keyword("precision", ast.Constant(bits))]):
            return bits in range(1, 256) and bool(_DECIMAL.fullmatch(digits))
        case ast.Call(ast.Name(name), [base, exponent], []) if name in _POWERS:
            match = re.fullmatch(r"(?:Integer|Rational)\(-?([0-9]+)(, [0-9]{1,2})?\)", ast.unparse(exponent))
            if match is None:
                return False
            power *= max(int(match[1]), 1)
            return power <= _MOST_POWER and _is_arithmetic(base, power)
        case ast.Call(ast.Name(name), arguments, []) if _SIZE_FUNCTIONS.fullmatch(name):
            return all(_is_arithmetic(argument, power) for argument in arguments)
    return False


def _range_key(text: str) -> str:
    """The size that a range is for. torch only looks it up, but counts up to the number of a data-dependent one."""
    if text.startswith(("u", "zuf")) and not _SYMBOL.fullmatch(text):
        raise RefusedError(f"the size {quoted(text)} is numbered beyond the limits")
    return _literal(text)


# Containers of inputs and outputs

_TUPLE, _LIST, _DICT, _ORDERED_DICT = "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict"
_BUILT_IN = {
    **{name: name for name in (_TUPLE, _LIST, _DICT, _ORDERED_DICT)},
    "collections.namedtuple": _TUPLE,
    "torch.fx.immutable_collections.immutable_list": _LIST,
    "torch.fx.immutable_collections.immutable_dict": _DICT,
}


def _input_structure(text: str) -> str:
    protocol, stored = json.loads(text)
    tree = _containers(stored, is_input=True)
    if [tree["type"], *(child["type"] for child in tree["children_spec"])] != [_TUPLE, _TUPLE, _DICT]:
        raise ValueError("the inputs are not arguments and keywords")
    for name in json.loads(tree["children_spec"][1]["context"]):
        _variable(name)
    return json.dumps([protocol, tree])


def _output_structure(text: str) -> str:
    protocol, stored = json.loads(text)
    return json.dumps([protocol, _containers(stored, is_input=False)])


def _containers(tree: dict[str, Any], is_input: bool, depth: int = 0) -> dict[str, Any]:
    """The same nesting in built-in containers. An output's class becomes a dict if it has keys, and else a tuple."""
    if depth > limits.NESTING:
        raise RefusedError(f"it nests containers beyond the limit of {limits.NESTING} levels")
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    if is_input and tree["type"] not in _BUILT_IN:
        raise RefusedError(f"it takes a {quoted(tree['type'])} as an input")
    kind = _BUILT_IN.get(tree["type"], _DICT)
    children = [_containers(child, is_input, depth + 1) for child in tree["children_spec"]]
    keys = None
    if kind in (_DICT, _ORDERED_DICT):
        keys = _plain_keys(tree["context"], len(children))
        if keys is None and is_input:
            raise RefusedError(f"the keys {quoted(tree['context'])} of an input are not plain text or numbers")
        if keys is None:
            kind = _TUPLE
    return {"type": kind, "context": json.dumps(keys), "children_spec": children}


def _plain_keys(context: Any, count: int) -> list[Any] | None:
    try:
        keys = json.loads(context)
    except (TypeError, ValueError):  # a class stores its context in any form that it likes
        return None
    if not isinstance(keys, list) or len(keys) != count:
        return None
    are_plain = all(isinstance(key, int) or (isinstance(key, str) and _stays_in_quotes(key)) for key in keys)
    return keys if are_plain and len(set(keys)) == count else None


# Every field of the schema that may hold a string, as a value or as a key. A rule returns what torch gets.
_STRING_RULES: dict[str, Callable[[str], str]] = {
    "Argument.as_operator": _tensor_operator,
    "Argument.as_string": _literal,
    "Argument.as_strings": _literal,
    "BufferMutationSpec.buffer_name": _path,
    "ConstantValue.as_string": _literal,
    "Device.type": _word,
    "ExportedProgram.opset_version": _word,
    "ExportedProgram.range_constraints": _range_key,
    "ExportedProgram.torch_version": _label,
    "ExportedProgram.verifiers": _word,
    "GradientToParameterSpec.parameter_name": _path,
    "GradientToUserInputSpec.user_input_name": _variable,
    "Graph.sym_bool_values": _variable,
    "Graph.sym_float_values": _variable,
    "Graph.sym_int_values": _variable,
    "Graph.tensor_values": _variable,
    "GraphArgument.name": lambda name: _path(_variable(name)),
    "InputToBufferSpec.buffer_name": _path,
    "InputToConstantInputSpec.name": _variable,
    "InputToParameterSpec.parameter_name": _path,
    "InputToTensorConstantSpec.tensor_constant_name": _path,
    "ModuleCallEntry.fqn": _label,
    "ModuleCallSignature.forward_arg_names": _variable,
    "ModuleCallSignature.in_spec": _input_structure,
    "ModuleCallSignature.out_spec": _output_structure,
    "NamedArgument.name": _word,
    "Node.metadata": str,  # made harmless by _with_inert_notes
    "Node.name": _variable,
    "Node.target": _target,
    "ParameterMutationSpec.parameter_name": _path,
    "SymBoolArgument.as_name": _variable,
    "SymExpr.expr_str": _size,
    "SymFloatArgument.as_name": _variable,
    "SymIntArgument.as_name": _variable,
    "TensorArgument.name": _variable,
    "UserInputMutationSpec.user_input_name": _variable,
}
