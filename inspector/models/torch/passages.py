"""Watches the tensors that pass into and out of a model's modules."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any, NamedTuple

import torch

from inspector.models.running import own_random_state
from inspector.models.torch.copying import copy_module
from inspector.models.torch.eager import EagerModel

Visit = Callable[[str, bool, list[torch.Tensor]], None]  # a module's path, whether it is returning, and the tensors


class Passage(NamedTuple):
    """A module being entered or left."""

    module: str
    is_leaving: bool
    call: int  # how often that has happened before in this run

    def names(self, count: int) -> list[str]:
        """Returns a name for each of its tensors, such as "blocks.0.output0"."""
        side = "output" if self.is_leaving else "input"
        again = f".call{self.call}" if self.call else ""
        return [f"{self.module}.{side}{index}{again}" for index in range(count)]


class Passages:
    """Numbers the passages of one run, and follows which module is running."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._stack = [""]

    def next(self, module: str, is_leaving: bool) -> tuple[Passage, str]:
        """Returns the passage, and the module whose own code ran just before it."""
        passage, running = Passage(module, is_leaving, self._counts[module, is_leaving]), self._stack[-1]
        self._counts[module, is_leaving] += 1
        if is_leaving:
            self._stack.pop()
        else:
            self._stack.append(module)
        return passage, running


def run_ends(results: list[Any], arguments: list[torch.Tensor], model: torch.nn.Module) -> dict[str, tuple[str, Any]]:
    """Names all that a run leaves behind, its results first. Each comes with the module that answers for it."""
    ends = {f"output{index}": ("", result) for index, result in enumerate(results)}
    ends |= {f"input{index}.written": ("", argument) for index, argument in enumerate(arguments)}
    return ends | {f"{name}.written": (name.rpartition(".")[0], buffer) for name, buffer in model.named_buffers()}


def watchable(eager: EagerModel) -> list[str]:
    """Returns the paths of the submodules that run, less those inside a `torch.cond`, which allows no side effect."""
    module, reached = copy_module(eager.module), set()
    paths = [path for path, part in module.named_modules() if path and not isinstance(part, torch.jit.ScriptModule)]
    watch(module, paths, lambda path, *_: None if torch.compiler.is_compiling() else reached.add(path))
    with torch.no_grad(), own_random_state():
        for call in eager.calls:
            call.copy().of(module)
    return [path for path in paths if path in reached]


def watch(model: torch.nn.Module, paths: Collection[str], visit: Visit) -> None:
    """Changes the model for good. Hooks would not do, as torch.compile reuses code that it made without them."""
    for path in paths:
        module = model.get_submodule(path)
        module.forward = _watched(module.forward, path, visit)


def _watched(forward: Callable[..., Any], path: str, visit: Visit) -> Callable[..., Any]:
    @wraps(forward)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        visit(path, False, _tensors((arguments, keywords)))
        output = forward(*arguments, **keywords)
        visit(path, True, _tensors(output))
        return output

    return watched


def _tensors(tree: Any) -> list[torch.Tensor]:
    """It is plain enough for torch.compile to trace."""
    if isinstance(tree, torch.Tensor):
        return [tree] if tree.layout == torch.strided and not (tree.is_nested or tree.is_quantized) else []
    if isinstance(tree, dict):
        return _tensors(list(tree.values()))
    if isinstance(tree, list | tuple):
        return [tensor for item in tree for tensor in _tensors(item)]
    if is_dataclass(tree) and not isinstance(tree, type):
        return _tensors([getattr(tree, field.name) for field in fields(tree)])
    return []
