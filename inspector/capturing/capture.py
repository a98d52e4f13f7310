"""Runs a PyTorch model where it is, and writes a dump of it."""

import fnmatch
import io
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from inspector import targets
from inspector.capturing.on_target import (
    BUFFER,
    DUMP,
    GRAPH,
    INPUTS,
    TARGETS_FILES,
    Call,
    Job,
    quiet_export,
    write_capture,
)
from inspector.capturing.recorder import Recorder
from inspector.capturing.taps import Model, Taps, chosen_taps, exported
from inspector.comparing.transfers import copied
from inspector.comparing.trees import adapter_for
from inspector.dump import Dump, load
from inspector.exceptions import InspectorError, public, warn
from inspector.io.writing import WholeFiles, make_folder
from inspector.ir.inputs import plain_containers
from inspector.ir.names import nearest
from inspector.progress import progress
from inspector.render.text import first_line
from inspector.runtimes.executorch.etdump.runs import MODULE_CALL
from inspector.runtimes.executorch.etdump.writer import DumpWriter
from inspector.runtimes.executorch.etrecord.record import MANIFEST
from inspector.runtimes.folder import Folder
from inspector.targets.runner import Target

Filter = str | Iterable[str] | Callable[[str, torch.nn.Module], bool]


@dataclass(frozen=True)
class Arguments:
    """One call with both kinds of argument, as an exported program's example may be."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any]


@public
def capture(
    model: Model,
    inputs: Any,
    folder: str | os.PathLike[str],
    *,
    modules: Filter = "*",
    repeats: int = 1,
    warmup: int = 0,
    pause: float = 0,
    tensors: bool = True,
    convert_inputs: bool = True,
    on: Target | None = None,
    taps: Taps = None,
) -> Dump:
    """Writes each module's times and outputs to `folder`, in place of any earlier capture, and loads them.

    With `on`, the model is exported and run on that target, and the folder has all that `diagnose` needs.

    Args:
        inputs: a tuple of arguments, a dictionary of keywords or a tensor; or a list with one of those a run.
        modules: patterns such as "blocks.*.attn", or a function of a module's path and the module.
        repeats: how many times to run all the inputs. `diff` needs five runs to judge times, and does best with 30.
        warmup: how many runs to make first, unrecorded.
        pause: seconds to wait before each run. Runs that are spread over seconds are not all hit by one busy moment.
        tensors: False records only times.
        convert_inputs: moves inputs to the device of the model's weights and, if none has their float type, to that.
        on: one of `inspector.targets`, or any function from an ExportedProgram to a function of the inputs.
        taps: with `on`, the intermediate values to judge: True for all layers, or patterns of modules or nodes.
    """
    if not 0 <= pause < math.inf:
        raise InspectorError(f"pause is {pause}; give seconds from 0 up, such as 0.1")
    if on is not None:
        if modules != "*" or warmup or not tensors:
            raise InspectorError("modules, warmup and tensors are for a capture without on=; choose layers with taps=")
        job = replace(job_for(model, inputs, on, repeats), pause=pause)
        return capture_on_target(job, chosen_taps(job.program, taps), Path(folder).expanduser())
    if taps:
        raise InspectorError("taps need a target; give on=, or choose modules with modules=")
    if not isinstance(model, torch.nn.Module):
        raise InspectorError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    runs = inputs if isinstance(inputs, list) else [inputs]
    if not runs or repeats < 1:
        raise InspectorError("there is nothing to run; give at least one input, and repeats of 1 or more")
    chosen, folder = _chosen(_uncompiled(model), modules), Path(folder).expanduser()
    _check_free(folder)
    _warn_of_training(model)
    weights: list[Any] = [*model.parameters()] or [*model.buffers()]
    runs = [_converted(run, weights) for run in runs] if convert_inputs else runs
    devices = {leaf.device for leaf in (*weights, *tree_leaves(runs)) if torch.is_tensor(leaf) and not leaf.is_meta}
    make_folder(folder)
    with WholeFiles() as files:
        with torch.no_grad(), files.open(folder / BUFFER) if tensors else io.BytesIO() as buffer:
            for _ in range(warmup):
                arguments, keywords = _call(runs[0])
                model(*arguments, **keywords)
            recorder = Recorder(writer := DumpWriter(buffer), model, devices, tensors)
            with recorder.hooked(chosen):
                for run in progress(runs * repeats, "capturing", "run"):
                    time.sleep(pause)
                    recorder.run(*_call(run))
        with files.open(folder / INPUTS) as file:
            calls = [plain_containers(run if isinstance(run, Mapping | tuple) else (run,)) for run in runs]
            torch.save(tree_map(_saved, calls) * repeats, file)
        files.write(folder / DUMP, writer.finish())
        for name in (GRAPH, *TARGETS_FILES) if (folder / GRAPH).exists() else ():
            files.remove(folder / name)
        if not tensors:
            files.remove(folder / BUFFER)
    if recorder.unlogged:
        warn(f"a dump cannot hold {', '.join(sorted(recorder.unlogged))}, so those outputs are logged as None")
    return load(folder)


@quiet_export()
def job_for(model: Model, inputs: Any, target: Target, repeats: int = 1) -> Job:
    """Exports the model, and runs it eagerly, for the export to be checked against."""
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise InspectorError(f"the model is a {type(model).__name__}; give a torch.nn.Module or an ExportedProgram")
    if not callable(target) or isinstance(target, torch.nn.Module):
        raise InspectorError(f"the target is a {type(target).__name__}; give one such as inspector.targets.eager()")
    if any(target is getattr(targets, name) for name in targets.__all__):
        raise InspectorError(f"that function makes a target, so call it: {target.__name__}()")
    calls = [_call(run) for run in (inputs if isinstance(inputs, list) else [inputs])] * max(repeats, 0)
    if not calls:
        raise InspectorError("there is nothing to run; give at least one input, and repeats of 1 or more")
    if isinstance(model, ExportedProgram):
        return Job(exported(model, *calls[0]), calls, target, [])
    model = _uncompiled(model)
    _warn_of_training(model)
    eager_outputs = _eager_outputs(model, calls)  # first, or wrong inputs would be blamed on the export
    with _restored(model):
        program = exported(model, *calls[0])
    return Job(program, calls, target, eager_outputs)


def _eager_outputs(model: torch.nn.Module, calls: list[Call]) -> list[list[torch.Tensor]]:
    buffers, found = {name: buffer.clone() for name, buffer in model.named_buffers()}, []
    with _restored(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for run, call in enumerate(calls):
            try:
                outputs = torch.func.functional_call(model, buffers, *copied(call, to_host=False))
            except Exception as error:  # the model may raise any kind
                form = (
                    ". A list has one entry for each run, and a tuple has one run's arguments" if len(calls) > 1 else ""
                )
                raise InspectorError(
                    f"the model itself fails on the inputs of run {run}: {first_line(error)}; "
                    f"give inputs that it takes{form}"
                ) from error
            found.append([leaf.clone() for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)])
    return found


@contextmanager
def _restored(model: torch.nn.Module) -> Iterator[None]:
    """Puts back the attributes that a forward method sets, such as a counter or a cache."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


def capture_on_target(job: Job, taps: Collection[str], folder: Path) -> Dump:
    _check_free(folder, "program")
    write_capture(job, taps, folder)
    return load(folder)


def _uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def _warn_of_training(model: torch.nn.Module) -> None:
    if any(
        module.training and ("Dropout" in type(module).__name__ or "BatchNorm" in type(module).__name__)
        for module in model.modules()
    ):
        warn("the model is in training mode, so dropout and batch norm change its outputs; call model.eval()")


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


def _check_free(folder: Path, *more_roles: str) -> None:
    """Only what `capture` wrote is replaced."""
    found = Folder.at(folder, depth=1)
    taken = [source for role in ("dump", "record", "buffer", "inputs", *more_roles) for source in found.all(role)]
    is_ours = any(source.size and source.map().find(MODULE_CALL.encode()) >= 0 for source in found.all("dump"))
    is_ours |= any(MANIFEST.encode() in source.head(256) for source in found.all("record"))
    for source in taken:
        if not is_ours or Path(source.name).name not in (DUMP, BUFFER, INPUTS, GRAPH, *TARGETS_FILES):
            raise InspectorError(f"{source.name}: would be replaced, or taken for the capture's; choose another folder")


def _converted(run: Any, weights: list[torch.Tensor]) -> Any:
    devices = {weight.device for weight in weights}
    if len(devices) == 1:
        run = tree_map_only(torch.Tensor, lambda tensor: tensor.to(*devices), run)
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point() and weight.itemsize > 1}
    if len(dtypes) == 1 and not any(torch.is_tensor(leaf) and leaf.dtype in dtypes for leaf in tree_leaves(run)):
        run = _copied(run, dtypes.pop())
    return run


def _call(run: Any) -> Call:
    """On copies, since a model may write to its inputs."""
    if isinstance(run, Arguments):
        return _copied((run.positional, run.keywords))  # type: ignore[no-any-return]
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
