"""Runs a PyTorch model where it is, and writes a dump of it."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from inspector.capturing.recorder import Recorder
from inspector.comparing.transfers import copied
from inspector.dump import Dump, load
from inspector.exceptions import InspectorError, warn
from inspector.io.writing import make_folder, whole_file, write_whole
from inspector.ir.inputs import plain_containers
from inspector.ir.names import nearest
from inspector.progress import progress
from inspector.runtimes.executorch.etdump.runs import MODULE_CALL
from inspector.runtimes.executorch.etdump.writer import DumpWriter
from inspector.runtimes.folder import Folder

Filter = str | Iterable[str] | Callable[[str, torch.nn.Module], bool]
_DUMP, _BUFFER, _INPUTS = "model.etdp", "debug.bin", "inputs.pt"


def capture(
    model: torch.nn.Module,
    inputs: Any,
    folder: str | os.PathLike[str],
    *,
    modules: Filter = "*",
    repeats: int = 1,
    warmup: int = 0,
    tensors: bool = True,
    convert_inputs: bool = True,
) -> Dump:
    """Writes each module's times and outputs to `folder`, in place of any earlier capture, and loads them.

    Args:
        inputs: a tuple of arguments, a dictionary of keywords or a tensor; or a list with one of those a run.
        modules: patterns such as "blocks.*.attn", or a function of a module's path and the module.
        repeats: how many times to run all the inputs. `diff` needs five runs to judge times, and does best with 30.
        warmup: how many runs to make first, unrecorded.
        tensors: False records only times.
        convert_inputs: moves inputs to the device of the model's weights and, if none has their float type, to that.
    """
    if not isinstance(model, torch.nn.Module):
        raise InspectorError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    runs = inputs if isinstance(inputs, list) else [inputs]
    if not runs or repeats < 1:
        raise InspectorError("there is nothing to run; give at least one input, and repeats of 1 or more")
    chosen, folder = _chosen(model, modules), Path(folder).expanduser()
    _check_free(folder)
    if any(
        module.training and ("Dropout" in type(module).__name__ or "BatchNorm" in type(module).__name__)
        for module in model.modules()
    ):
        warn("the model is in training mode, so dropout and batch norm change its outputs; call model.eval()")
    weights: list[Any] = [*model.parameters()] or [*model.buffers()]
    runs = [_converted(run, weights) for run in runs] if convert_inputs else runs
    devices = {leaf.device for leaf in (*weights, *tree_leaves(runs)) if torch.is_tensor(leaf) and not leaf.is_meta}
    make_folder(folder)
    with torch.no_grad(), whole_file(folder / _BUFFER) as buffer:
        for _ in range(warmup):
            arguments, keywords = _call(runs[0])
            model(*arguments, **keywords)
        recorder = Recorder(writer := DumpWriter(buffer), model, devices, tensors)
        with recorder.hooked(chosen):
            for run in progress(runs * repeats, "capturing", "run"):
                recorder.run(*_call(run))
        dump = writer.finish()
        (folder / _DUMP).unlink(missing_ok=True)  # the old events must never meet the new tensors
    if not tensors:
        (folder / _BUFFER).unlink()
    with whole_file(folder / _INPUTS) as file:
        calls = [plain_containers(run if isinstance(run, Mapping | tuple) else (run,)) for run in runs]
        torch.save(tree_map(_saved, calls) * repeats, file)
    write_whole(folder / _DUMP, dump)
    if recorder.unlogged:
        warn(f"a dump cannot hold {', '.join(sorted(recorder.unlogged))}, so those outputs are logged as None")
    return load(folder)


def _chosen(model: torch.nn.Module, wanted: Filter) -> dict[str, torch.nn.Module]:
    every = {path: module for path, module in model.named_modules() if path}
    if callable(wanted):
        chosen = {path for path, module in every.items() if wanted(path, module)}
    else:
        chosen = set()
        for pattern in [wanted] if isinstance(wanted, str) else wanted:
            chosen |= (found := {path for path in every if fnmatch.fnmatchcase(path, pattern)})
            if not found and pattern != "*":
                raise InspectorError(
                    f"no module is named like {pattern!r}; {nearest(pattern, every, 'named_modules()')}"
                )
    if scripted := {path for path in chosen if isinstance(every[path], torch.jit.ScriptModule)}:
        warn(f"{len(scripted):,} modules are TorchScript, which takes no hooks, and are not recorded")
    return {path: module for path, module in every.items() if path in chosen and path not in scripted}


def _check_free(folder: Path) -> None:
    """Only what `capture` wrote is replaced."""
    found = Folder.at(folder, depth=1)
    taken = [source for role in ("dump", "record", "buffer", "inputs") for source in found.all(role)]
    is_ours = any(source.size and source.map().find(MODULE_CALL.encode()) >= 0 for source in found.all("dump"))
    for source in taken:
        if not is_ours or Path(source.name).name not in (_DUMP, _BUFFER, _INPUTS):
            raise InspectorError(f"{source.name}: would be replaced, or taken for the capture's; choose another folder")


def _converted(run: Any, weights: list[torch.Tensor]) -> Any:
    devices = {weight.device for weight in weights}
    if len(devices) == 1:
        run = tree_map_only(torch.Tensor, lambda tensor: tensor.to(*devices), run)
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point() and weight.itemsize > 1}
    if len(dtypes) == 1 and not any(torch.is_tensor(leaf) and leaf.dtype in dtypes for leaf in tree_leaves(run)):
        run = copied(run, to_host=False, dtype=dtypes.pop())
    return run


def _call(run: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """On copies, since a model may write to its inputs."""
    run = copied(dict(run) if isinstance(run, Mapping) else run, to_host=False)
    return ((), run) if isinstance(run, dict) else (run if isinstance(run, tuple) else (run,), {})


def _saved(given: Any) -> Any:
    """Only what can be opened again without running code."""
    if torch.is_tensor(given):
        return given.detach().as_subclass(torch.Tensor).to("cpu", copy=True)
    return given if type(given) in (bool, int, float, str) else None
