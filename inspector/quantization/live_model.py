"""Runs the float model that the user gave as a module or an exported program. Only a copy of it ever runs."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from inspector.accuracy.real_float import GIVEN, CannotRunError, Memory, RealModel, widened
from inspector.ir.graph import Graph, Values
from inspector.ir.inputs import leaves
from inspector.ir.recording import Recording
from inspector.ir.trace import Trace

_EXPORT_IT = "an ExportedProgram says how it is called"
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def live_model(model: torch.nn.Module | ExportedProgram, recording: Recording) -> RealModel:
    call = (
        partial(_call_program, model) if isinstance(model, ExportedProgram) else partial(_call_module, model, recording)
    )
    return RealModel(GIVEN, partial(_guarded, call))


def _guarded(call: Callable[..., Any], trace: Trace, inputs: Values, memory: Memory) -> list[Any]:
    """The model may write to its inputs, draw random numbers, or return its own buffers."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            returned = leaves(call(trace, copy.deepcopy(inputs), memory))
    except CannotRunError:
        raise
    except Exception as error:  # the model may raise any kind
        message = str(error).strip().partition("\n")[0]
        raise CannotRunError(f"it raises {type(error).__name__} on the method's inputs ({message})") from error
    return [value.detach().cpu().clone() for value in returned if torch.is_tensor(value)]


def _call_program(program: ExportedProgram, trace: Trace, inputs: Values, memory: Memory) -> Any:
    if "model" not in memory:
        memory["model"] = copy.deepcopy(program.module())
    specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    varying = [spec.name for spec in specs if not isinstance(spec, ConstantArgument)]
    if len(varying) != len(inputs):
        raise CannotRunError(f"it takes {len(varying)} inputs, and the method takes {len(inputs)}")
    given = dict(zip(varying, (inputs[name] for name in trace.graph.inputs), strict=True))
    for node in program.graph.find_nodes(op="placeholder"):
        if torch.is_tensor(given.get(node.name)) and given[node.name].is_floating_point():
            given[node.name] = given[node.name].to(node.meta["val"].dtype)
    flat = [spec.value if isinstance(spec, ConstantArgument) else given[spec.name] for spec in specs]
    arguments, keywords = program.call_spec.in_spec.unflatten(flat)
    return memory["model"](*arguments, **keywords)


def _call_module(module: torch.nn.Module, recording: Recording, trace: Trace, inputs: Values, memory: Memory) -> Any:
    if "model" not in memory:
        memory["model"] = _for_inference(getattr(module, "_orig_mod", module))
    running = memory["model"]
    method = getattr(running, trace.method or "forward", None)
    if trace.method == "forward" or not inspect.ismethod(method):
        function, signature = running, inspect.signature(running.forward)
    else:
        function, signature = method, inspect.signature(method)
    values = _with_literals(trace, {name: widened(value) for name, value in inputs.items()}, recording)
    keywords = _as_keywords(values, signature)
    return function(*values.values()) if keywords is None else function(**keywords)


def _for_inference(module: torch.nn.Module) -> torch.nn.Module:
    running = copy.deepcopy(module).cpu()
    for part in running.modules():
        part.training = False  # an exported module refuses eval()
        # Without grad, this encoder gives zeros for padded positions. Exported, it computes them.
        if isinstance(part, torch.nn.TransformerEncoder):
            part.use_nested_tensor = False
    is_half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in running.parameters())
    return running.float() if is_half else running


def _with_literals(trace: Trace, inputs: Values, recording: Recording) -> Values:
    """All the arguments in order. A graph lacks the values of those that export fixed, so the user's inputs say."""
    names = _argument_names(trace.graph)
    if len(names) == len(inputs):
        return {name: inputs[name] for name in names}
    offered = [value for _, value in recording.inputs.keyed(trace.run)] if recording.inputs else []
    if len(offered) != len(names):
        fixed = ", ".join(name for name in names if name not in inputs)
        raise CannotRunError(f"the files do not say what export fixed {fixed} at; {_EXPORT_IT}")
    return {name: inputs.get(name, value) for name, value in zip(names, offered, strict=True)}


def _argument_names(graph: Graph) -> list[str]:
    return [given.name for given in graph.placeholders if given.kind in ("input", "literal")]


def _as_keywords(values: Values, signature: inspect.Signature) -> Values | None:
    """Export names an input after its parameter, and an item of a tuple or a dictionary after that and its key.

    None if the names do not say where every value goes.
    """
    parameters = [name for name, parameter in signature.parameters.items() if parameter.kind in _NAMED]
    keywords = {name: values[name] for name in parameters if name in values}
    left = {name: value for name, value in values.items() if name not in keywords}
    for parameter in sorted(set(parameters) - set(keywords), key=len, reverse=True):
        items = {name.removeprefix(f"{parameter}_"): name for name in left if name.startswith(f"{parameter}_")}
        if items and list(items) == [str(index) for index in range(len(items))]:
            keywords[parameter] = tuple(left.pop(name) for name in items.values())
        elif items and not any(key[:1].isdecimal() for key in items):
            keywords[parameter] = {key: left.pop(name) for key, name in items.items()}
    return None if left else keywords
