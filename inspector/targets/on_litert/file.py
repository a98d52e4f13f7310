"""Runs a model that is a .tflite file already."""

import re
from contextlib import suppress
from enum import Enum
from typing import Any

import torch

from inspector.backends import litert
from inspector.exceptions import InspectorError
from inspector.io.worker import Workers
from inspector.numerics.arrays import to_numpy, to_torch
from inspector.render.text import counted, shortened
from inspector.targets.runner import TargetError
from inspector.tflite.files import unpack
from inspector.tflite.signatures import signatures

_NO_GPU = "No adapters found"
_REFUSED = re.compile(
    r"not supported by GPU delegate:\n(.*?)^(No|\d+) operations will run on the GPU.*? (\d+) ", re.S | re.M
)
_OR_THE_CPU = 'or give accelerator="cpu" to test the CPU'
_MOST_CHARACTERS = 80


class Accelerator(Enum):
    """Each with its backend and, on the CPU, LiteRT's name for its set of kernels."""

    REFERENCE = litert.CPU.name, "BUILTIN_REF"
    NO_DELEGATE = litert.CPU.name, "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    CPU = litert.CPU.name, "AUTO"
    GPU_IN_FLOAT32 = litert.GPU_IN_FLOAT32.name, None
    GPU_IN_FLOAT16 = litert.GPU_IN_FLOAT16.name, None


class FileFunction:
    """It takes the inputs by position or by name. It returns torch's tensors if it is given any, and else NumPy's."""

    def __init__(self, content: bytes, accelerator: Accelerator, workers: Workers) -> None:
        model = unpack(content, "the model")
        self.signature = signatures(model)[0]
        self.scales = self.signature.quantized_borders(model)
        self.nbytes = len(content)
        self.backend, kernels = accelerator.value
        self.nanoseconds: int | None = None  # of the last run
        self.notes: tuple[str, ...] = ()
        self._worker = workers.lend(self)
        key, inputs, outputs = self.signature.key, self.signature.inputs, self.signature.outputs
        names = None if key is None else (key, inputs, outputs)
        if kernels:
            self._worker.ask("load_on_cpu", content, names, kernels)
        else:
            self._load_on_gpu(content, names, accelerator is Accelerator.GPU_IN_FLOAT32)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> list[Any]:
        given = dict(zip(self.signature.inputs, arguments, strict=False)) | keywords
        arrays = [
            to_numpy(given[name].contiguous()) if torch.is_tensor(given[name]) else given[name]
            for name in self.signature.inputs
        ]
        self.nanoseconds = None
        outputs, self.nanoseconds = self._worker.ask("run", arrays)
        return [to_torch(output) for output in outputs] if any(map(torch.is_tensor, given.values())) else list(outputs)

    def _load_on_gpu(self, content: bytes, names: Any, in_float32: bool) -> None:
        """Given the CPU too, LiteRT falls back on that, and only its log tells. So the GPU is first tried alone."""
        with suppress(RuntimeError):
            self._worker.ask("load_on_gpu", content, names, in_float32, False)
            return
        if any(_NO_GPU in line for line in self._worker.log()):
            raise InspectorError(f"LiteRT finds no GPU; install a Vulkan driver as docs/litert.md says, {_OR_THE_CPU}")
        if not self._worker.is_ready:
            raise RuntimeError("LiteRT's process ended as it compiled the model for the GPU")
        self._worker.ask("load_on_gpu", content, names, in_float32, True)
        refused = _REFUSED.search("\n".join(self._worker.log()))
        if refused is None:
            raise TargetError("LiteRT's GPU accelerator did not take the model", f"Check its driver, {_OR_THE_CPU}")
        reasons, on_gpu, on_cpu = _refusals(refused[1].splitlines()), refused[2], int(refused[3])
        if on_gpu == "No":
            raise TargetError(
                f"the GPU took none of the model's operators, so all would run on the CPU: {reasons}",
                f"Write them another way, {_OR_THE_CPU}",
            )
        self.notes = (
            f"{counted(on_cpu, 'operator')} of {int(on_gpu) + on_cpu} stayed on the CPU, as the GPU refuses {reasons}.",
        )


def _refusals(lines: list[str]) -> str:
    """Each line is an operator and a reason, which may end with a tensor's name. One reason for each will do."""
    parts = (line.partition(". ")[0].partition(":") for line in reversed(lines))
    reasons = {op: reason.strip(". ") for op, _, reason in parts if reason.strip(". ")}
    return ", ".join(f"{op} ({shortened(reason, _MOST_CHARACTERS, False)})" for op, reason in sorted(reasons.items()))
