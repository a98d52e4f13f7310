"""Takes a submodule out of a model, as it is when a run first calls it."""

from typing import Any

import torch

from inspector.models.running import own_random_state
from inspector.models.torch.copying import copy_module
from inspector.models.torch.eager import EagerModel
from inspector.targets.calls import Call


def called_submodule(eager: EagerModel, path: str, run: int) -> tuple[torch.nn.Module, Call] | None:
    """A copy of it with its arguments. None if that run never calls it."""
    model, found = copy_module(eager.module), list[tuple[torch.nn.Module, Call]]()
    submodule = dict(model.named_modules(remove_duplicate=False)).get(path)
    if submodule is None or isinstance(submodule, torch.jit.ScriptModule):
        return None

    def keep(module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        hook.remove()
        found.append((copy_module(module), Call(arguments, keywords).copy()))

    with torch.no_grad(), own_random_state():
        for call in eager.calls[:run]:
            call.copy().of(model)
        hook = submodule.register_forward_pre_hook(keep, with_kwargs=True)
        eager.calls[run].copy().of(model)
    return next(iter(found), None)
