"""PyTorch itself: on another device, in another type, or compiled."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map, tree_map_only

from inspector.backends.in_process import torch_backend
from inspector.exceptions import InspectorError
from inspector.render.text import first_line
from inspector.targets.runner import Runner, Target


def eager(*, device: str | torch.device = "cpu", dtype: torch.dtype | None = None) -> Target:
    """Runs the program operator by operator on `device`, with `dtype` in place of float32."""
    if not isinstance(dtype, torch.dtype | None):
        raise InspectorError(f"dtype is {dtype!r}; give one of torch's, such as torch.float16")
    try:
        torch.empty(0, device=device, dtype=dtype)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InspectorError(f"torch cannot use {device} here ({first_line(error)}); choose another device") from None

    def converted(value: Any) -> Any:
        if torch.is_tensor(value):
            return value.to(device, dtype if value.dtype == torch.float32 else None)
        return dtype if value is torch.float32 and dtype else value

    def target(program: ExportedProgram) -> Runner:
        module = move_to_device_pass(program, torch.device(device)).module()
        for traced in (part for part in module.modules() if isinstance(part, torch.fx.GraphModule)):
            for node in traced.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), converted)
            traced.recompile()
        for part in module.modules():
            tensors = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False), *vars(part).items()]
            for name, tensor in ((name, value) for name, value in tensors if torch.is_tensor(value)):
                new = converted(tensor.detach())
                setattr(part, name, torch.nn.Parameter(new, False) if isinstance(tensor, torch.nn.Parameter) else new)

        def run(*arguments: Any, **keywords: Any) -> Any:
            arguments, keywords = tree_map(converted, (arguments, keywords))
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, module(*arguments, **keywords))

        return Runner(run, torch_backend(torch.device(device).type, str(dtype)))

    return target


def compiled(**options: Any) -> Target:
    """Runs the program under `torch.compile(**options)`."""

    def target(program: ExportedProgram) -> Runner:
        return Runner(torch.compile(program.module(), **options), "torch.compile")

    return target
