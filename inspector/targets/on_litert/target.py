"""LiteRT, for a .tflite model or through litert-torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from inspector.exceptions import InspectorError
from inspector.io.extras import optional_module
from inspector.io.worker import Workers
from inspector.ir.change import Change, Point
from inspector.ir.experiment import Runtime
from inspector.targets.runner import Target
from inspector.targets.toolchain import BuiltInTarget, Toolchain, ToolchainStep, Workarounds, is_plain_data

# LiteRT has no way to keep single layers in float32, or off its GPU accelerator.
_IN_FLOAT32 = Change(
    "GPU in float32", Point.TOOLCHAIN, "# For GpuOptions(enforce_f32=enforce_f32).\nenforce_f32 = True"
)


def litert(*, accelerator: str = "cpu", dtype: torch.dtype | None = None, **convert_options: Any) -> Target:
    """Runs a .tflite model's first signature, or a program that `litert_torch.convert` makes one of.

    It refuses a model of which the GPU takes nothing. If the GPU takes a part, a note lists what stayed on the CPU.

    Args:
        accelerator: "cpu", which is XNNPACK, or "gpu".
        dtype: what the GPU computes in. As in LiteRT, the default is torch.float16; torch.float32 is its `enforce_f32`.
        convert_options: for `litert_torch.convert`, such as `enable_x64=True`.
    """
    if accelerator not in ("cpu", "gpu"):
        raise InspectorError(f'{accelerator!r} is not an accelerator; choose "cpu" or "gpu"')
    if dtype not in (None, torch.float32) and (accelerator, dtype) != ("gpu", torch.float16):
        raise InspectorError(f"LiteRT's {accelerator.upper()} does not compute in {dtype}; leave dtype out")
    optional_module("ai_edge_litert", "litert")
    from inspector.targets.on_litert.file import Accelerator, FileFunction
    from inspector.tflite.runtime import start_worker

    on_gpu = Accelerator.GPU_IN_FLOAT32 if dtype == torch.float32 else Accelerator.GPU_IN_FLOAT16
    chosen, workers = on_gpu if accelerator == "gpu" else Accelerator.CPU, Workers(start_worker)

    def running_on(accelerator: Accelerator, model: Any) -> Callable[..., list[Any]]:
        if isinstance(model, ExportedProgram):
            from inspector.targets.on_litert.program import ProgramFunction

            return ProgramFunction(model, partial(running_on, accelerator), convert_options)
        if not isinstance(model, bytes | bytearray):
            raise InspectorError(
                f"LiteRT runs PyTorch's models and .tflite files, and was given a {type(model).__name__}; "
                "for an ONNX model, use inspector.targets.onnxruntime()"
            )
        return FileFunction(bytes(model), accelerator, workers)

    converter = ToolchainStep("converter", partial(running_on, Accelerator.REFERENCE))
    for_files = [
        ToolchainStep("kernel", partial(running_on, Accelerator.NO_DELEGATE)),
        ToolchainStep("delegate", partial(running_on, chosen)),
    ]
    settings = {"accelerator": accelerator, "in_float32": dtype == torch.float32, "convert": convert_options}
    runtime = Runtime("litert", settings) if is_plain_data(settings) else None
    workarounds = Workarounds(
        lambda faults: [_IN_FLOAT32] if chosen is Accelerator.GPU_IN_FLOAT16 else [],
        lambda variables: litert(
            accelerator=accelerator, dtype=torch.float32 if variables["enforce_f32"] else dtype, **convert_options
        ),
    )
    return BuiltInTarget(for_files[-1].target, Toolchain([converter, *for_files], for_files, runtime, workarounds))
