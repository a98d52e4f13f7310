"""Times a live model's modules and logs what they return."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from inspector.aten.origins import line_name, running_line
from inspector.comparing.trees import named_leaves, to_tensor
from inspector.runtimes.executorch.etdump.runs import EXECUTE, MODULE_CALL
from inspector.runtimes.executorch.etdump.writer import DumpWriter, Loggable


class Recorder:
    """Each module is an instruction. Its clock stands still while it writes, so that costs the model nothing."""

    def __init__(self, writer: DumpWriter, model: torch.nn.Module, devices: set[torch.device], tensors: bool) -> None:
        self._writer, self._model, self._devices, self._tensors = writer, model, devices, tensors
        self._instructions: dict[str, tuple[int, bytes]] = {}  # by path: the number, and the metadata
        self._starts: dict[str, list[int]] = defaultdict(list)
        self._stood_still = time.perf_counter_ns()
        self.unlogged: set[str] = set()  # element types

    def hooked(self, modules: dict[str, torch.nn.Module]) -> ExitStack:
        with ExitStack() as hooks:
            # A compiled model must not trace these.
            enter, leave = map(torch.compiler.disable, (self._enter, self._leave))
            for path, module in modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, path)))
                hooks.enter_context(module.register_forward_hook(partial(leave, path)))
            return hooks.pop_all()

    def run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._enter("")
        output = self._model(*arguments, **keywords)
        with self._pause() as now:
            start, values = self._log("", self._model, output, now)
            self._writer.span(None, EXECUTE, start, now)
            for value in values:
                self._writer.value(None, value)
            self._writer.end_run()

    def _enter(self, path: str, *_: Any) -> None:
        with self._pause() as now:
            self._starts[path].append(now)

    def _leave(self, path: str, module: torch.nn.Module, _: Any, output: Any) -> None:
        with self._pause() as now:
            self._log(path, module, output, now)

    @contextmanager
    def _pause(self) -> Iterator[int]:
        self._synchronize()
        now = time.perf_counter_ns() - self._stood_still
        yield now
        self._stood_still = time.perf_counter_ns() - now

    def _synchronize(self) -> None:
        for device in self._devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

    def _log(self, path: str, module: torch.nn.Module, output: Any, now: int) -> tuple[int, list[Loggable]]:
        leaves = list(named_leaves(output).values())
        if path not in self._instructions:
            self._instructions[path] = len(self._instructions), _metadata(leaves)
        (instruction, metadata), start = self._instructions[path], self._starts[path].pop()
        values = [self._stored(leaf, path) for leaf in leaves] if self._tensors else []
        for value in values:
            self._writer.value(instruction, value)
        self._writer.span(instruction, f"{type(module).__name__}@{path}", start, now)
        self._writer.span(instruction, MODULE_CALL, start, now, metadata)
        return start, values

    def _stored(self, leaf: Any, path: str) -> Loggable:
        if isinstance(leaf, bool | int | float) and type(leaf).__module__ == "builtins":
            return leaf if isinstance(leaf, float) or leaf.bit_length() < 64 else None
        if torch.is_tensor(leaf) and leaf.is_nested:
            leaf = torch.nested.to_padded_tensor(leaf, 0)
        if (tensor := to_tensor(leaf, f"the output of {path or 'the model'}")) is None:
            return None
        if (stored := self._writer.store(tensor)) is None:
            self.unlogged.add(str(tensor.dtype))
        return stored


def _metadata(leaves: list[Any]) -> bytes:
    backend = next((leaf.device.type for leaf in leaves if torch.is_tensor(leaf)), None)
    line = running_line(Recorder.run)
    facts = {"source": line and line_name(*line), "backend": backend}
    return json.dumps({key: text for key, text in facts.items() if text}).encode()
