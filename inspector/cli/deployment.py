"""The model file, its inputs and its target, as `locate` and `repair` take them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from inspector.exceptions import InspectorError

_TARGETS = ("executorch", "xnnpack", "onnxruntime", "litert", "compiled", "eager")
_OPTIONS = {"provider": ["onnxruntime"], "device": ["eager"], "accelerator": ["litert"], "dtype": ["eager", "litert"]}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="an .onnx, a .tflite, or torch.export's .pt2")
    parser.add_argument("--on", required=True, choices=_TARGETS, type=str.lower, help="executorch is its CPU kernels")
    parser.add_argument(
        "--inputs",
        metavar="FILE",
        help=".pt, .npz, .safetensors or, for .onnx and .tflite, Polygraphy's .json (default: a .pt2 file's example)",
    )
    parser.add_argument(
        "--provider", metavar="NAME", action="append", help="for onnxruntime, such as CUDAExecutionProvider"
    )
    parser.add_argument("--device", help="for eager, such as cuda or mps (default: cpu)")
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), type=str.lower, help="for litert (default: cpu)")
    parser.add_argument(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="for eager (default: float32), or litert's gpu (default: float16)",
    )
    parser.add_argument("--signature", metavar="NAME", help="of a .tflite file, if the inputs fit several")
    parser.add_argument("--timeout", metavar="SECONDS", type=float, help="for the target to compile, and for each run")
    parser.add_argument("--budget", metavar="SECONDS", type=float, help="for the whole search (default: 3600)")


def model_and_target(arguments: Namespace) -> tuple[Any, Any]:
    """The model is a path, unless that is of a .pt2 file."""
    from inspector.io.source import Source
    from inspector.tflite.files import is_tflite_file

    for name, served in _OPTIONS.items():
        if getattr(arguments, name) and arguments.on not in served:
            raise InspectorError(f"--{name} is for --on {' or '.join(served)}")
    target = _target(arguments)
    if arguments.model.suffix.lower() == ".onnx" or is_tflite_file(arguments.model):
        return arguments.model, target
    from inspector.io.pt2 import read_program

    return read_program(Source.at(arguments.model, "program")), target


def inputs_of(model: Any, file: str | None) -> Any:
    return file if isinstance(model, Path) else _program_inputs(model, file)


def limits(arguments: Namespace) -> dict[str, Any]:
    from inspector.locating.budget import BUDGET
    from inspector.models.running import TIMEOUT

    return {
        "timeout": TIMEOUT if arguments.timeout is None else arguments.timeout,
        "budget": BUDGET if arguments.budget is None else arguments.budget,
        "signature": arguments.signature,
    }


def _program_inputs(program: Any, file: str | None) -> list[Any]:
    """A file's tensors take the places of the example's: by name if it has all the names, and else in order."""
    import torch
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

    from inspector.io.source import Source
    from inspector.io.tensor_files import read_tensor_file

    if program.example_inputs is None:
        raise InspectorError("the program has no example inputs; save it again as torch.export.export returned it")
    if file is None:
        return [program.example_inputs]
    examples, structure = tree_flatten(program.example_inputs)
    names = [name for name in program.graph_signature.user_inputs if isinstance(name, str)]
    content, runs = read_tensor_file(Source.at(file, "inputs")), []
    for entry in content if isinstance(content, list) else [content]:
        is_named = isinstance(entry, dict) and entry.keys() >= set(names)
        tensors = [entry[name] for name in names] if is_named else tree_leaves(entry)
        if len(tensors) != sum(map(torch.is_tensor, examples)) or (
            isinstance(entry, dict) and len(entry) > 1 and not is_named
        ):
            raise InspectorError(
                f"{file}: does not fit the program; give its inputs {', '.join(names)}, by name or as a tuple"
            )
        given = map(torch.as_tensor, tensors)
        runs.append(tree_unflatten([next(given) if torch.is_tensor(one) else one for one in examples], structure))
    return runs


def _target(arguments: Namespace) -> Any:
    import torch

    from inspector import targets
    from inspector.io.extras import optional_module

    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    if arguments.on == "eager":
        return targets.eager(device=arguments.device or "cpu", dtype=dtype)
    if arguments.on == "litert":
        return targets.litert(accelerator=arguments.accelerator or "cpu", dtype=dtype)
    if arguments.on == "xnnpack":
        xnnpack = optional_module("executorch.backends.xnnpack.partition.xnnpack_partitioner", "executorch")
        return targets.executorch(partitioner=[xnnpack.XnnpackPartitioner()])
    if arguments.provider:
        return targets.onnxruntime(providers=arguments.provider)
    return getattr(targets, arguments.on)()
