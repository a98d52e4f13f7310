"""Finds a delegate's backend, by its name in the record or by its events."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from inspector.backends import aoti, core_ml, cpu, ethos_u, in_process, litert, nxp, openvino, qualcomm, vulkan, xnnpack
from inspector.backends.backend import Backend
from inspector.ir.arithmetic import Arithmetic

BACKENDS: dict[str, Backend] = {
    module.BACKEND.name: module.BACKEND for module in (cpu, xnnpack, vulkan, ethos_u, qualcomm, core_ml, nxp, openvino)
} | {backend.name: backend for backend in (*aoti.BACKENDS, *in_process.BACKENDS, *litert.BACKENDS)}


def amend(name: str, **hooks: Any) -> None:
    BACKENDS[name] = replace(BACKENDS.get(name, Backend(name)), **{key: hook for key, hook in hooks.items() if hook})


def backend_for(name: str | None, events: Iterable[str] = ()) -> Backend:
    """One that we do not know has its events come through as written. Without a record it has no name."""
    if name is not None:
        return BACKENDS.get(name) or Backend(name)
    events = list(events)
    for backend in BACKENDS.values():
        if backend.signature and any(re.search(backend.signature, event) for event in events):
            return backend
    return Backend("")


def arithmetic_of(names: Iterable[str]) -> dict[str, Arithmetic]:
    """How each of these backends computes, as a `Trace` takes it."""
    return {name: backend_for(name).arithmetic for name in set(names)}


def target_for(name: str | None) -> str:
    """The code of the target that runs on a backend."""
    if name is None or name.endswith("Backend"):
        return f"inspector.targets.executorch(partitioner=[{backend_for(name).partitioner}])"
    return "target"
