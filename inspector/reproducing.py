"""Writes the script that shows a finding on the real runtime, and runs it to see that it does."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from inspector.exceptions import InspectorError
from inspector.ir.experiment import Experiment, is_same_failure
from inspector.ir.graph import ATEN
from inspector.ir.part import Part
from inspector.ir.trace import Trace
from inspector.progress import status
from inspector.render.part_source import UnwritableError
from inspector.render.standalone import WRONG, standalone_files
from inspector.replay import operators
from inspector.replay.parts import RunValues, expected_of, shrunk

_SMALL_BYTES = 64 << 10  # a part with fewer is not shrunk
_SECONDS = 600  # for a script


class NoScriptError(InspectorError):
    """No script could be made that shows the fault."""


def failing_script(experiment: Experiment, trace: Trace) -> dict[str, bytes]:
    """The files, by name."""
    place = experiment.place
    stem = re.sub(r"\W", "_", place.node or place.origin.module or "model", flags=re.ASCII).strip("_")[-80:]
    reason = "no part of the model was seen to fail by itself"
    try:
        for part in _parts(experiment, trace):
            expected = expected_of(part, trace.oracle) if part else []
            files = standalone_files(_for(experiment, part), stem or "model", part, expected)
            with status("running the script"):
                said = _run(files)
            if said is not None and _shows(experiment, said):
                return files
            reason = "it passes by itself" if said is None else f"it ends in {said.strip().splitlines()[-1][:200]!r}"
    except UnwritableError as error:
        reason = f"it cannot spell {error}"
    raise NoScriptError(f"no standalone script shows this fault, as {reason}")


def _parts(experiment: Experiment, trace: Trace) -> Iterator[Part | None]:
    """The smaller first. None stands for the experiment's module."""
    if experiment.module is not None:
        yield None
    if not experiment.nodes:
        return
    part = Part.of(trace.graph, [trace.graph.by_name[name] for name in experiment.nodes], RunValues(trace))
    # The graph may be from a file, whose operators must not reach anything but tensor arithmetic.
    for node in part.nodes if trace.graph.operators == ATEN else ():
        if not node.implicit and operators.spelling(node.op) is None:
            raise UnwritableError(node.op)
    if sum(value.nbytes for value in part.values.values() if torch.is_tensor(value)) > _SMALL_BYTES:
        smaller = shrunk(part, trace.oracle)
        if smaller is not part:
            yield smaller
    yield part


def _for(experiment: Experiment, part: Part | None) -> Experiment:
    """ExecuTorch has its quantized kernels in a library apart."""
    runtime = experiment.runtime
    if runtime and runtime.name == "executorch" and part and any(node.info.is_quantized for node in part.nodes):
        return replace(experiment, runtime=replace(runtime, options=runtime.options | {"is_quantized": True}))
    return experiment


def _run(files: dict[str, bytes]) -> str | None:
    """Returns what the script printed, if it failed."""
    with tempfile.TemporaryDirectory(prefix="inspector-") as folder:
        for name, content in files.items():
            (Path(folder) / name).write_bytes(content)
        # ExecuTorch looks for its flatc on the PATH.
        environment = os.environ | {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        }
        try:
            done = subprocess.run(
                [sys.executable, next(iter(files))],
                cwd=folder,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"no result in {_SECONDS} s"
    printed = done.stdout.decode(errors="replace")
    if done.returncode < 0:
        return f"{printed}\nthe runtime's process ended with status {done.returncode}"
    return printed if done.returncode else None


def _shows(experiment: Experiment, printed: str) -> bool:
    if experiment.failure is None:
        return bool(re.search(rf"^AssertionError: output \d+ {WRONG}", printed, re.MULTILINE))
    return is_same_failure(experiment.failure, printed)
