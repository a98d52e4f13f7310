"""Runs ExecuTorch programs in a `Worker`."""

import contextlib
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

_OPTIONAL_KERNELS = ("executorch.kernels.quantized", "executorch.extension.llm.custom_ops.custom_ops")


class Server:
    """Keeps the last program loaded, and with it that program's state."""

    def __init__(self) -> None:
        self._runtime = import_module("executorch.runtime").Runtime.get()
        for name in _OPTIONAL_KERNELS:
            with contextlib.suppress(Exception):  # not every build has them
                import_module(name)
        self._path: Path | None = None
        self._program: Any = None
        self._method: Any = None

    def execute(self, path: Path, data_files: list[Path], inputs: list[Any]) -> tuple[list[Any], int]:
        if path != self._path:
            self._path = self._method = self._program = None  # frees the last program first
            self._program = self._runtime.load_program(path, enable_etdump=True, **_data_option(data_files))
            self._method = self._program.load_method("forward")
            self._path = path
        start = time.perf_counter_ns()
        outputs = self._method.execute(inputs)
        return list(outputs), time.perf_counter_ns() - start

    def save_timings(self, path: Path, dump: Path) -> None:
        if path == self._path:
            self._program.write_etdump_result_to_file(str(dump), str(dump.with_suffix(".bin")))


def _data_option(data_files: list[Path]) -> dict[str, Path]:
    if not data_files:
        return {}
    if len(data_files) == 1:
        return {"data_path": data_files[0]}
    return {"data_path": _merged(data_files)}


def _merged(data_files: list[Path]) -> Path:
    """One file with the weights of all, as the Python runtime takes only one."""
    serializer = import_module("executorch.extension.flat_tensor.serialize.serialize").FlatTensorSerializer()
    cord = import_module("executorch.exir._serialize._cord").Cord
    buffers: list[bytes] = []
    entries = {}
    for path in data_files:
        payload = serializer.deserialize(cord(path.read_bytes()))
        for key, entry in payload.named_data.items():
            entries[key] = replace(entry, buffer_index=len(buffers) + entry.buffer_index)
        buffers += payload.buffers
    merged = data_files[0].with_name("merged.data")
    with merged.open("wb") as file:
        serializer.serialize(replace(payload, buffers=buffers, named_data=entries)).write_to_file(file)
    return merged
