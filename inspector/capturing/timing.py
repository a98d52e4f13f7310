"""Captures a model on a target, with the times of its operators from runs that have no taps."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from inspector.models.deploying import AnyModel, deploy
from inspector.models.model import ChooseTaps
from inspector.models.running import Pace, capture_with_taps
from inspector.runtimes.captures.capture import Capture
from inspector.targets.runner import Target
from inspector.targets.toolchain import timing_operators, toolchains_used


def timed_capture(
    pace: Pace, choose_taps: ChooseTaps | None, signature: str | None, model: AnyModel, inputs: Any, target: Target
) -> Capture:
    with toolchains_used() as used, nullcontext() if choose_taps else timing_operators():
        deployment = deploy(model, inputs, target, pace, choose_taps, signature)
    first = deployment.first
    can_time = any(toolchain.times_operators for toolchain in used) and not any(run.failure for run in first.runs)
    ran_the_module = deployment.submodule is not None  # itself, and not a program with operators
    if not (can_time and deployment.model and (choose_taps or ran_the_module)):
        return first

    with timing_operators():
        plain = capture_with_taps(deployment.model, deployment.target, (), pace)
    if not (plain.times and choose_taps):
        return replace(first, times=plain.times)
    runs = [
        replace(tapped, nanoseconds=own.nanoseconds, start=own.start)
        for tapped, own in zip(first.runs, plain.runs, strict=True)
    ]
    return replace(first, runs=runs, times=plain.times, files=plain.files)  # the program that ships
