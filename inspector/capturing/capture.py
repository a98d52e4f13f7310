"""`capture`: runs a model, on a target or where it is, and saves the runs in a folder."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from inspector.capturing.in_place import Filter, capture_in_place
from inspector.capturing.timing import timed_capture
from inspector.dump import Dump, load
from inspector.exceptions import InspectorError, public
from inspector.ir.finding import NOT_COMPILED
from inspector.locating.taps import Taps, chosen_taps
from inspector.models.deploying import AnyModel, quiet_export
from inspector.models.running import TIMEOUT, Pace
from inspector.prompting.runs import captured
from inspector.runtimes.captures.writing import folder_for_capture, save_capture
from inspector.targets.runner import Target


@public
def capture(
    model: AnyModel,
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
    timeout: float = TIMEOUT,
    signature: str | None = None,
) -> Dump:
    """Runs the model, saves the runs in `folder` in place of any earlier capture, and loads them.

    With `on`, the model runs on that target, and the folder has all that `diagnose`, `profile` and `tokens` need.
    Without it, a PyTorch model runs where it is, and the folder has each module's times and outputs, for `diff`.
    A file that no capture wrote, or that has changed since, is never replaced.

    Args:
        inputs: a tuple of arguments, a dictionary of keywords, a tensor or a `Prompt`; or a list of those.
        repeats: how many times to run all the inputs. `diff` needs five runs to judge times, and does best with 30.
        pause: seconds to wait before each run. Runs that are spread over seconds are not all hit by one busy moment.

    On a target:
        on: one of `inspector.targets`, or any function from an ExportedProgram to a function of the inputs.
        taps: the intermediate values to judge: True for all layers, or patterns of modules or nodes.
        timeout: the seconds that the target may take to compile the model, and to make each run.
        signature: which of a .tflite file's to run, if the inputs fit several.

    Without a target:
        modules: patterns such as "blocks.*.attn", or a function of a module's path and the module.
        warmup: how many runs to make first, unrecorded.
        tensors: False records only times.
        convert_inputs: moves inputs to the device of the model's weights and, if none has their float type, to that.
    """
    pace, folder = Pace(timeout, pause), Path(folder).expanduser()
    runs = inputs if isinstance(inputs, list) else [inputs]
    if not runs or repeats < 1:
        raise InspectorError("there is nothing to run; give at least one input, and repeats of 1 or more")
    if on is not None:
        if modules != "*" or warmup or not tensors:
            raise InspectorError("modules, warmup and tensors are for a capture without on=; choose layers with taps=")
        _capture_on_target(model, runs * repeats, folder, on, taps, pace, signature)
    elif taps:
        raise InspectorError("taps need a target; give on=, or choose modules with modules=")
    else:
        capture_in_place(
            model,
            runs,
            folder,
            modules=modules,
            repeats=repeats,
            warmup=warmup,
            pause=pause,
            tensors=tensors,
            convert_inputs=convert_inputs,
        )
    return load(folder)


def _capture_on_target(
    model: AnyModel, runs: list[Any], folder: Path, target: Target, taps: Taps, pace: Pace, signature: str | None
) -> None:
    destination = folder_for_capture(folder)
    choose = partial(chosen_taps, taps=taps) if taps else None
    with quiet_export():
        made = captured(model, runs, target, partial(timed_capture, pace, choose, signature))
    for run in made.runs:
        if run.failure and run.failure.cause == NOT_COMPILED:
            raise InspectorError(f"{run.failure.evidence}; inspector.locate finds the layer that it fails on")
    save_capture(made, destination)
