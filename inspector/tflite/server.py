"""Runs LiteRT in a `Worker`."""

import time
from importlib import import_module
from typing import Any

import numpy as np

# A signature's key, and its names for the subgraph's inputs and outputs in their order. None if the file has none.
Signature = tuple[str, list[str], list[str]] | None


class Server:
    """Keeps the last model loaded, and with it that model's variables."""

    def __init__(self) -> None:
        self._model: Any = None

    def load_on_cpu(self, content: bytes, signature: Signature, kernels: str) -> None:
        self._model = None
        self._model = _interpreted(content, signature, kernels)

    def load_on_gpu(self, content: bytes, signature: Signature, in_float32: bool, with_cpu: bool) -> None:
        self._model = None
        self._model = _Compiled(content, signature, in_float32, with_cpu)

    def run(self, inputs: list[Any]) -> tuple[list[Any], int]:
        """Returns the outputs and the nanoseconds."""
        start = time.perf_counter_ns()
        outputs = self._model.run(inputs)
        return outputs, time.perf_counter_ns() - start

    def reference(self, content: bytes, inputs: list[Any]) -> list[Any]:
        return _interpreted(content, None, "BUILTIN_REF").run(inputs)


def _interpreted(content: bytes, signature: Signature, kernels: str) -> "_Interpreted":
    """A few operators, such as ROUND and ELU, have one plain kernel, which the reference resolver does not list."""
    resolver = getattr(import_module("ai_edge_litert.interpreter").OpResolverType, kernels)
    options = {"experimental_default_delegate_latest_features": True} if kernels == "AUTO" else {}
    try:
        return _Interpreted(content, signature, experimental_op_resolver_type=resolver, **options)
    except ValueError:
        if kernels != "BUILTIN_REF":
            raise
        return _interpreted(content, signature, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")


class _Interpreted:
    """The interpreter takes every element type, and outputs whose size depends on the data."""

    def __init__(self, content: bytes, signature: Signature, **options: Any) -> None:
        self._interpreter = import_module("ai_edge_litert.interpreter").Interpreter(model_content=content, **options)
        self._signature = signature
        self._interpreter.allocate_tensors()

    def run(self, inputs: list[Any]) -> list[Any]:
        interpreter = self._interpreter
        if self._signature:
            key, input_names, output_names = self._signature
            outputs = interpreter.get_signature_runner(key)(**dict(zip(input_names, inputs, strict=True)))
            return [outputs[name] for name in output_names]
        places = list(zip(interpreter.get_input_details(), inputs, strict=True))
        for details, array in places:
            interpreter.resize_tensor_input(details["index"], array.shape)
        interpreter.allocate_tensors()
        for details, array in places:
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


class _Compiled:
    def __init__(self, content: bytes, signature: Signature, in_float32: bool, with_cpu: bool) -> None:
        litert = import_module("ai_edge_litert.compiled_model")
        accelerators = litert.HardwareAccelerator.GPU | (litert.HardwareAccelerator.CPU if with_cpu else 0)
        options = litert.Options(accelerators, gpu_options=litert.GpuOptions(enforce_f32=in_float32))
        self._content = content  # the runtime does not copy it
        self._model = litert.CompiledModel.from_buffer(content, options=options)
        self._key, self._inputs, self._outputs = signature or self._only_signature()

    def _only_signature(self) -> tuple[str, list[str], list[str]]:
        ((key, names),) = self._model.get_signature_list().items()
        return key, names["inputs"], names["outputs"]

    def run(self, inputs: list[Any]) -> list[Any]:
        model, key = self._model, self._key
        arrays, declared = dict(zip(self._inputs, inputs, strict=True)), model.get_input_tensor_details(key)
        for name, array in arrays.items():
            if list(array.shape) != list(declared[name]["shape"]):
                model.resize_input_tensor_by_name(key, name, array.shape)
        given = {name: model.create_input_buffer_by_name(key, name) for name in arrays}
        # A tensor has one buffer, even if it is both an input and an output, or is returned twice.
        buffers, results = {declared[name]["index"]: buffer for name, buffer in given.items()}, {}
        for name, details in model.get_output_tensor_details(key).items():
            if details["index"] not in buffers:
                buffers[details["index"]] = model.create_output_buffer_by_name(key, name)
            results[name] = buffers[details["index"]]
        for name, array in arrays.items():
            given[name].write(array.reshape(-1).view(np.uint8))
        model.run_by_name(key, given, results)
        return [_read(results[name]) for name in self._outputs]


def _read(buffer: Any) -> Any:
    """As bytes, since the Python bindings refuse int16 and int64."""
    details = buffer.get_tensor_details()
    dtype = np.dtype(details["dtype"])
    return buffer.read(int(np.prod(details["shape"])) * dtype.itemsize, np.uint8).view(dtype).reshape(details["shape"])
