"""One output as a pytest case that needs only torch. Text from the record enters the code only through repr()."""

import inspect
import io
import keyword
import math
import re
from functools import partial
from types import FunctionType
from typing import Any

import torch

from inspector.accuracy.judging.output import JudgedOutput
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.exceptions import InspectorError
from inspector.ir.graph import Node, Ref, TorchName
from inspector.replay import operators
from inspector.replay.interpreter import AtenOracle

_CASE = '''\
"""One output that a device computed, with its inputs, for the author of the kernel.

Make `kernel` call your implementation. Until then it returns what the device did.
"""

{imports}

ABOUT = {about}

# inputs: the operator's inputs and weights. expected, device: the two outputs.
# limit: how far each element may be off. allowed: the relative L2 error that all may have together.
CASE = torch.load(Path(__file__).with_name({data!r}), weights_only=True)


def kernel(inputs):
    return CASE["device"]


def reference(inputs):
    v = dict(inputs)
{body}
    return v[{value!r}]
{helpers}

def check(output):
    assert (output.shape, output.dtype) == (CASE["expected"].shape, CASE["expected"].dtype)
    sides = (torch.view_as_real(side) if side.is_complex() else side for side in (output, CASE["expected"]))
    actual, expected = (side.double() for side in sides)
    alike = (actual == expected) | (actual.isnan() & expected.isnan())
    error = (actual - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(alike, 0)
    wrong = error > CASE["limit"]
    first = tuple(wrong.nonzero()[0].tolist()) if wrong.any() else None
    assert first is None, (
        f"{{int(wrong.sum())}} of {{wrong.numel()}} elements are wrong; "
        f"at {{first}}, {{actual[first].item()}} should be {{expected[first].item()}}"
    )
    finite = error.isfinite() & expected.isfinite()
    relative = (error[finite].norm() / expected[finite].norm()).item()
    assert not relative > CASE["allowed"], f"relative error {{relative:.3g}}, allowed {{CASE['allowed']:.3g}}"


def test_reference():
    check(reference(CASE["inputs"]))


def test_kernel():
    check(kernel(CASE["inputs"]))
'''


def repro_files(output: JudgedOutput) -> dict[str, bytes]:
    """The test and its data, by file name."""
    subgraph, verdict = output.subgraph, output.verdict
    stem = re.sub(r"\W", "_", subgraph.node.name, flags=re.ASCII)[:80]
    helpers: dict[str, None] = {}
    body = "\n".join(f"    {_statement(subgraph, node, helpers)}" for node in subgraph.nodes)
    is_needed = {
        "import math": True,
        "import operator": "operator." in body,
        "from pathlib import Path": True,
        "from typing import Any": bool(helpers),
        "\nimport torch": True,
        "import torch.ao.quantization.fx._decomposed": "torch.ops.quantized_decomposed." in body,
    }
    origin, instruction = subgraph.node.origin, subgraph.observation.instruction
    about = {"run": subgraph.trace.run, "instruction": instruction, "node": subgraph.node.name}
    about |= {"op": subgraph.node.op, "module": origin.module, "source": origin.source}
    code = _CASE.format(
        imports="\n".join(line for line, needed in is_needed.items() if needed),
        about="{\n" + "".join(f"    {key!r}: {value!r},\n" for key, value in about.items()) + "}",
        data=f"{stem}.pt",
        body=body,
        value=subgraph.value,
        helpers="".join(f"\n\n{source}" for source in helpers),
    )
    case = {
        # Copies, because a view would bring the whole of its storage along.
        "inputs": {
            name: value.clone() if torch.is_tensor(value) else value for name, value in subgraph.given().items()
        },
        "expected": subgraph.expected.clone(),
        "device": subgraph.actual,
        "limit": verdict.limit(),
        "allowed": math.inf if verdict.by_choice else verdict.allowed,
    }
    torch.save(case, data := io.BytesIO())
    return {f"{stem}.pt": data.getvalue(), f"test_{stem}.py": code.encode()}


def _statement(subgraph: Subgraph, node: Node, helpers: dict[str, None]) -> str:
    targets = ", ".join(f"v[{name!r}]" for name in node.outputs)
    if node.implicit:
        return f"{targets} = v[{node.inputs[0]!r}]"
    arguments = list(node.arguments)
    oracle = subgraph.trace.oracle
    if isinstance(oracle, AtenOracle) and (replacement := oracle.replacements.get(node.name)):
        if isinstance(replacement, partial):
            arguments, replacement = [*arguments, *replacement.keywords.items()], replacement.func
        helpers |= sources_of(replacement)
        function = replacement.__name__
    elif (spelling := operators.spelling(node.op)) is None:
        raise InspectorError(f"{node.op} is not one of torch's, so a test that needs only torch cannot compute it")
    else:
        function = spelling
        if isinstance(own := operators.find(node.op), FunctionType) and own.__name__ == spelling:
            helpers |= sources_of(own)
        elif not spelling.startswith("torch.ops."):
            arguments = [("", value) for _, value in arguments]
    if node.mutates:  # it writes to copies, which become its last outputs
        written = dict(zip(node.mutates, node.outputs[len(node.results) :], strict=True))
        copies = [f"v[{new!r}] = {_literal(node.argument(name))}.clone()" for name, new in written.items()]
        arguments = [(name, Ref(written[name]) if name in written else value) for name, value in arguments]
        call = f"{function}({', '.join(_argument(name, value) for name, value in arguments)})"
        return "\n    ".join([*copies, "".join(f"v[{name!r}] = " for name in node.results) + call])
    listed = ", ".join(_argument(name, value) for name, value in arguments)
    return f"{targets}, *_ = {function}({listed})" if node.packed else f"{targets} = {function}({listed})"


def sources_of(function: Any) -> dict[str, None]:
    """Its source, after that of the functions of ours that it calls."""
    called = (function.__globals__.get(name) for name in function.__code__.co_names)
    inner = [source for other in called if isinstance(other, FunctionType) for source in sources_of(other)]
    return dict.fromkeys([*inner, inspect.getsource(function)])


def _argument(name: str, value: Any) -> str:
    if not name:
        return _literal(value)
    plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{name}={_literal(value)}" if plain else f"**{{{name!r}: {_literal(value)}}}"


def _literal(value: Any) -> str:
    match value:
        case Ref(name):
            return f"v[{name!r}]"
        case TorchName(name):
            return f"torch.{name}"
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case float() if not math.isfinite(value):
            return f"float({str(value)!r})"
    return repr(value)
