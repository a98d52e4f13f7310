"""Runs a PyTorch model where it is, with hooks on its modules, and writes a dump of that."""

import fnmatch
import io
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from inspector.capturing.recorder import Recorder
from inspector.comparing.transfers import copied
from inspector.comparing.trees import adapter_for
from inspector.exceptions import InspectorError, warn
from inspector.io.writing import WholeFiles
from inspector.ir.inputs import plain_containers
from inspector.ir.names import nearest
from inspector.models.torch.deploying import uncompiled, warn_of_training
from inspector.progress import progress
from inspector.prompting.prompt import prompts_in
from inspector.prompting.runs import Prompted
from inspector.runtimes.captures.layout import BUFFER, INPUTS
from inspector.runtimes.captures.ownership import CaptureFolder
from inspector.runtimes.executorch.etdump.writer import DumpWriter

Filter = str | Iterable[str] | Callable[[str, torch.nn.Module], bool]


def capture_in_place(
    model: Any,
    runs: list[Any],
    folder: Path,
    *,
    modules: Filter,
    repeats: int,
    warmup: int,
    pause: float,
    tensors: bool,
    convert_inputs: bool,
) -> None:
    if prompts := prompts_in(runs):
        model, texts, _ = Prompted(model, prompts).in_one_module()
        runs = [run for text in texts for run in text]
    if not isinstance(model, torch.nn.Module):
        raise InspectorError(f"the model is a {type(model).__name__}; give a torch.nn.Module, or a target with on=")
    chosen, destination = _chosen(uncompiled(model), modules), CaptureFolder(folder)
    warn_of_training(model)
    weights: list[Any] = [*model.parameters()] or [*model.buffers()]
    runs = [_converted(run, weights) for run in runs] if convert_inputs else runs
    devices = {leaf.device for leaf in (*weights, *tree_leaves(runs)) if torch.is_tensor(leaf) and not leaf.is_meta}
    with WholeFiles() as files:
        with torch.no_grad(), destination.open(files, BUFFER) if tensors else io.BytesIO() as buffer:
            for _ in range(warmup):
                arguments, keywords = _call(runs[0])
                model(*arguments, **keywords)
            recorder = Recorder(writer := DumpWriter(buffer), model, devices, tensors)
            with recorder.hooked(chosen):
                for run in progress(runs * repeats, "capturing", "run"):
                    time.sleep(pause)
                    recorder.run(*_call(run))
        with destination.open(files, INPUTS) as file:
            calls = [plain_containers(run if isinstance(run, Mapping | tuple) else (run,)) for run in runs]
            torch.save(tree_map(_saved, calls) * repeats, file)
        destination.finish(files, writer.finish())
    destination.prune()
    if recorder.unlogged:
        warn(f"a dump cannot hold {', '.join(sorted(recorder.unlogged))}, so those outputs are logged as None")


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


def _converted(run: Any, weights: list[torch.Tensor]) -> Any:
    devices = {weight.device for weight in weights}
    if len(devices) == 1:
        run = tree_map_only(torch.Tensor, lambda tensor: tensor.to(*devices), run)
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point() and weight.itemsize > 1}
    if len(dtypes) == 1 and not any(torch.is_tensor(leaf) and leaf.dtype in dtypes for leaf in tree_leaves(run)):
        run = _copied(run, dtypes.pop())
    return run


def _call(run: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """On copies, since a model may write to its inputs."""
    run = _copied(dict(run) if isinstance(run, Mapping) else run)
    return ((), run) if isinstance(run, dict) else (run if isinstance(run, tuple) else (run,), {})


def _copied(run: Any, dtype: torch.dtype | None = None) -> Any:
    """An object such as a cache is not copied, since it carries state from one run to the next."""
    return copied(run, to_host=False, dtype=dtype, shared=[leaf for leaf in tree_leaves(run) if not adapter_for(leaf)])


def _saved(given: Any) -> Any:
    """Only what can be opened again without running code."""
    if torch.is_tensor(given):
        return given.detach().as_subclass(torch.Tensor).to("cpu", copy=True)
    return given if type(given) in (bool, int, float, str) else None
