"""Runs a PyTorch program on LiteRT, through litert-torch's converter."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from inspector.backends import litert
from inspector.io.extras import optional_module
from inspector.targets.program_io import traced_outputs
from inspector.targets.runner import Target
from inspector.targets.stateless import Stateless
from inspector.tflite.files import unpack
from inspector.tflite.graph import read_graph
from inspector.tflite.signatures import signatures
from inspector.tflite.tensors import Scales

# The converter makes these types narrower unless it is given enable_x64.
_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}


class ProgramFunction:
    """A model is converted once for each set of sizes that it is called with."""

    def __init__(self, program: ExportedProgram, file_target: Target, options: dict[str, Any]) -> None:
        self._stateless, self._file_target, self._options = Stateless(program), file_target, options
        self._types = [value.dtype for value in traced_outputs(self._stateless.program) if torch.is_tensor(value)]
        self._is_dynamic = False
        self._converted: dict[tuple[torch.Size, ...], Any] = {}
        if program.example_inputs is None:
            raise ValueError("the program has no example inputs, which the converter needs")
        self._latest = self._function_for(self._stateless.inputs(*program.example_inputs))
        self.backend = litert.DYNAMIC[self._latest.backend].name if self._is_dynamic else self._latest.backend

    def __call__(self, /, *arguments: Any, **keywords: Any) -> list[Any]:
        leaves = self._stateless.inputs(arguments, keywords)
        function = self._latest = self._function_for(leaves)
        tensors = [self._narrowed(leaf) for leaf in leaves if torch.is_tensor(leaf)]
        scales = function.scales  # with a quant_config, the file may take and return integers
        given = {
            name: _stored(tensors[int(name.removeprefix("args_"))], scales.get(name))
            for name in function.signature.inputs
        }
        outputs = dict(zip(function.signature.outputs, function(**given), strict=True))
        names = (f"output_{position}" for position in range(len(self._types)))
        results = [
            _restored(torch.as_tensor(outputs[name]), dtype, scales.get(name))
            for name, dtype in zip(names, self._types, strict=True)
        ]
        return self._stateless.outputs(leaves, results)

    def __getattr__(self, name: str) -> Any:
        """The notes, the size and the last run's time are those of the converted model."""
        if name not in ("notes", "nbytes", "nanoseconds"):
            raise AttributeError(name)
        return getattr(self._latest, name)

    def _function_for(self, leaves: list[Any]) -> Any:
        tensors = tuple(leaf for leaf in leaves if torch.is_tensor(leaf))
        sizes = tuple(tensor.shape for tensor in tensors)
        if sizes not in self._converted:
            converter = optional_module("litert_torch", "litert-torch")
            with _without_progress():
                converted = converter.convert(_OnTensors(self._stateless.program, leaves), tensors, **self._options)
                content = converted.model_content()
            self._is_dynamic = "quant_config" in self._options and _has_dynamic_layers(content)
            self._converted[sizes] = self._file_target(content)
        return self._converted[sizes]

    def _narrowed(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._options.get("enable_x64") or tensor.dtype not in _NARROWED:
            return tensor
        return tensor.to(_NARROWED[tensor.dtype])


class _OnTensors(torch.nn.Module):
    """The converter takes a module, and names its inputs and outputs by their positions."""

    def __init__(self, program: ExportedProgram, leaves: list[Any]) -> None:
        super().__init__()
        self.model, self._structure = program.module(), program.call_spec.in_spec
        self._constants = {position: leaf for position, leaf in enumerate(leaves) if not torch.is_tensor(leaf)}
        self.training = False  # an exported module refuses eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        leaves = [
            self._constants[at] if at in self._constants else next(given) for at in range(self._structure.num_leaves)
        ]
        arguments, keywords = self._structure.unflatten(leaves)
        return tuple(filter(torch.is_tensor, tree_leaves(self.model(*arguments, **keywords))))


def _has_dynamic_layers(content: bytes) -> bool:
    model = unpack(content, "the converted model")
    graph = read_graph(model, signatures(model)[0], "the converted model", runs=1).graph
    return any(node.info.may_quantize for node in graph.nodes)


def _stored(tensor: torch.Tensor, quantized: tuple[torch.dtype, Scales] | None) -> torch.Tensor:
    if quantized is None or not tensor.is_floating_point():
        return tensor
    dtype, scales = quantized
    levels = (tensor / float(scales.scale)).round() + int(scales.zero_point)
    return levels.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _restored(result: torch.Tensor, dtype: torch.dtype, quantized: tuple[torch.dtype, Scales] | None) -> torch.Tensor:
    if quantized is not None and dtype.is_floating_point:
        return (result.long() - int(quantized[1].zero_point)).to(dtype) * float(quantized[1].scale)
    return result.to(dtype) if _NARROWED.get(dtype) == result.dtype else result


@contextmanager
def _without_progress() -> Iterator[None]:
    """It would print a dozen lines for each conversion."""
    name = "LITERT_TORCH_SHOW_PROGRESS"
    is_set = name in os.environ
    os.environ.setdefault(name, "no")
    try:
        yield
    finally:
        if not is_set:
            del os.environ[name]
