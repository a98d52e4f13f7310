"""A script that shows a fault on the real runtime, with none of our code. Text enters it only through repr()."""

import io
import re
import sys
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from inspector.accuracy.judging.judge import on_grid
from inspector.ir.experiment import Experiment, Runtime
from inspector.ir.finding import OUTPUT
from inspector.ir.graph import ATEN, ONNX, Values
from inspector.ir.part import Part
from inspector.render.file_repro import archive
from inspector.render.module_source import module_source
from inspector.render.part_files import as_onnx, as_tflite, conversions
from inspector.render.part_source import UnwritableError, part_source

WRONG = "is wrong"  # what the script says if the fault shows

_SCRIPT = '''\
"""A few operators that a runtime gets wrong. Run this with python or pytest. It fails until the fault is gone."""

{imports}

ABOUT = {about}
SEEN_WITH = {versions}
TOLERANCE = {tolerance:.2g}  # of an output's largest error over its largest value

HERE = Path(__file__).parent
{subject}
def on_the_runtime():
{run}


def test_the_runtime_agrees_with_the_reference():
    for position, (actual, expected) in enumerate(zip(on_the_runtime(), reference(), strict=True)):
        assert tuple(actual.shape) == tuple(expected.shape), f"output {{position}} {wrong}: it is {{actual.shape}}"
{type_check}\
        actual, expected = (np.array(side.tolist(), float) for side in (actual, expected))
        with np.errstate(all="ignore"):
            alike = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            error = np.where(alike, 0, np.nan_to_num(abs(actual - expected), nan=np.inf, posinf=np.inf))
        wrong = error > TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        assert not wrong.any(), (
            f"output {{position}} {wrong} in {{wrong.sum()}} of {{wrong.size}} elements: "
            f"{{actual[wrong][:4]}} should be {{expected[wrong][:4]}}"
        )


if __name__ == "__main__":
    test_the_runtime_agrees_with_the_reference()
    print("The runtime agrees with the reference.")
'''
_TYPE_CHECK = f"""\
        types = [str(side.dtype).removeprefix("torch.") for side in (actual, expected)]
        assert types[0] == types[1], f"output {{position}} {WRONG}: it is {{types[0]}}, not {{types[1]}}"
"""
_MODULE = """\
DATA = torch.load(HERE / "{stem}.pt", weights_only=True)


{source}

def fresh():
    return Part(DATA["weights"]), copy.deepcopy(DATA["arguments"]), copy.deepcopy(DATA["keywords"])


def tensors(results):
    return [leaf for leaf in tree_leaves(results) if torch.is_tensor(leaf)]


@torch.no_grad()
def reference():
    part, arguments, keywords = fresh()
    return tensors(part(*arguments, **keywords))

"""
_FILE = """\
MODEL = HERE / "{stem}.{suffix}"
INPUTS = dict(np.load(HERE / "{stem}.inputs.npz"))


def reference():
    return list(np.load(HERE / "{stem}.expected.npz").values())

"""
_ON_LITERT = """\
    accelerators = {accelerators}
    options = litert.Options(accelerators, gpu_options=litert.GpuOptions(enforce_f32={in_float32}))
    model = litert.CompiledModel.from_buffer(content, options=options)
    ((key, names),) = model.get_signature_list().items()
    inputs = {{name: model.create_input_buffer_by_name(key, name) for name in names["inputs"]}}
    outputs = {{name: model.create_output_buffer_by_name(key, name) for name in {outputs}}}
    for name, buffer in inputs.items():
        buffer.write(arrays[name].reshape(-1).view(np.uint8))
    model.run_by_name(key, inputs, outputs)
    results = []
    for buffer in outputs.values():
        shape, dtype = buffer.get_tensor_details()["shape"], np.dtype(buffer.get_tensor_details()["dtype"])
        results.append(buffer.read(int(np.prod(shape)) * dtype.itemsize, np.uint8).view(dtype).reshape(shape))
    return results"""
_LITERT_IMPORT = "from ai_edge_litert import compiled_model as litert"
_PACKAGES = {
    "eager": ["torch"],
    "compiled": ["torch"],
    "executorch": ["torch", "executorch", "torchao"],
    "onnxruntime": ["torch", "onnx", "onnxscript", "onnxruntime", "onnxruntime-ep-webgpu"],
    "litert": ["torch", "litert-torch", "ai-edge-litert"],
}

Code = tuple[list[str], str]  # the imports, and the body of `on_the_runtime`


def standalone_files(experiment: Experiment, stem: str, part: Part | None, expected: list[Any]) -> dict[str, bytes]:
    """By file name, the script first. Without a `part`, it is of the experiment's module."""
    runtime = experiment.runtime
    if runtime is None or runtime.name not in _PACKAGES:
        raise UnwritableError("the target")
    if part is None or part.graph.operators == ATEN:
        subject, files = _module_subject(experiment, stem, part)
        imports, run = _FOR_MODULES[runtime.name](runtime)
        imports = ["import copy", "import torch", "from torch.utils._pytree import tree_leaves", *imports]
        imports += ["import torch.ao.quantization.fx._decomposed"] * ("quantized_decomposed" in subject)
        run = f"    part, arguments, keywords = fresh()\n{run}"
    else:
        subject, files = _file_subject(stem, part, expected)
        imports, run = _onnx_file(runtime) if part.graph.operators == ONNX else _tflite_file(runtime)
    place = experiment.place
    about = {"operator": place.op, "step": experiment.step, "failure": experiment.failure}
    script = _SCRIPT.format(
        imports=_in_order(["from pathlib import Path", "import numpy as np", *imports]),
        about=_dict_source({key: value for key, value in about.items() if value}),
        versions=_dict_source(_versions(_PACKAGES[runtime.name])),
        tolerance=experiment.tolerance,
        subject=subject,
        run=run,
        wrong=WRONG,
        type_check=_TYPE_CHECK if experiment.stage == OUTPUT else "",
    )
    return {f"test_{stem}.py": script.encode(), **files}


def _module_subject(experiment: Experiment, stem: str, part: Part | None) -> tuple[str, dict[str, bytes]]:
    if part is None:
        module, call = experiment.module
        (source, weights), arguments, keywords = module_source(module), call.arguments, call.keywords
    else:
        (source, weights), arguments, keywords = part_source(part), tuple(part.inputs.values()), {}
    # Copies, because a view would bring the whole of its storage along.
    data = {"weights": weights, "arguments": arguments, "keywords": keywords}
    torch.save(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, data), saved := io.BytesIO())  # noqa: SLF001
    return _MODULE.format(stem=stem, source=source), {f"{stem}.pt": saved.getvalue()}


def _file_subject(stem: str, part: Part, expected: list[Any]) -> tuple[str, dict[str, bytes]]:
    suffix, outputs = part.graph.operators, dict(zip(part.outputs, expected, strict=True))
    if suffix == ONNX:
        content, inputs = as_onnx(part).SerializeToString(), part.inputs
    else:
        content, inputs = as_tflite(part)
        for name, node in conversions(part).items():
            if name in outputs and node.info.grid:
                outputs[name] = on_grid(outputs[name], node.info.grid)
    files = {suffix: content, "inputs.npz": _numbered(inputs), "expected.npz": _numbered(outputs)}
    return _FILE.format(stem=stem, suffix=suffix), {f"{stem}.{ending}": content for ending, content in files.items()}


def _numbered(tensors: Values) -> bytes:
    return archive({str(position): tensor for position, tensor in enumerate(tensors.values())})


def _eager(runtime: Runtime) -> Code:
    dtype, device = runtime.options.get("dtype"), runtime.options["device"]
    if dtype is not None and not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise UnwritableError(dtype)
    return (
        ["from torch.utils._pytree import tree_map_only"],
        f"""\
    device, dtype = {device!r}, {dtype and f"torch.{dtype}"}
    arguments, keywords = tree_map_only(
        torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), (arguments, keywords)
    )
    with torch.no_grad():
        return tensors(part.to(device, dtype)(*arguments, **keywords))""",
    )


def _compiled(runtime: Runtime) -> Code:
    options = f", **{runtime.options!r}" if runtime.options else ""
    return (
        [],
        f"    with torch.no_grad():\n        return tensors(torch.compile(part{options})(*arguments, **keywords))",
    )


def _executorch(runtime: Runtime) -> Code:
    imports = ["from executorch import exir", "from executorch.runtime import Runtime"]
    imports += ["import executorch.kernels.quantized"] * bool(runtime.options.get("is_quantized"))
    names = []
    for path in runtime.options["partitioners"]:
        if not re.fullmatch(r"executorch(\.\w+)+Partitioner", path, re.ASCII):
            raise UnwritableError(path)
        imports.append("from {} import {}".format(*path.rsplit(".", 1)))
        names.append(f"{path.rpartition('.')[2]}()")
    return (
        imports,
        f"""\
    edge = exir.to_edge_transform_and_lower(
        torch.export.export(part, arguments),
        partitioner=[{", ".join(names)}],
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
    )
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    return [output.clone() for output in program.load_method("forward").execute(arguments)]""",
    )


def _in_a_session(runtime: Runtime, content: str, arrays: str) -> Code:
    imports, lines = ["import onnxruntime"], []
    if "WebGpuExecutionProvider" in repr(runtime.options):
        imports.append("import onnxruntime_ep_webgpu")
        lines.append(
            'onnxruntime.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())'
        )
    lines += [
        f"session = onnxruntime.InferenceSession({content}, **{runtime.options!r})",
        f"return session.run(None, {{given.name: array for given, array in zip(session.get_inputs(), {arrays})}})",
    ]
    return imports, "\n".join(f"    {line}" for line in lines)


def _onnxruntime(runtime: Runtime) -> Code:
    imports, run = _in_a_session(runtime, "model.SerializeToString()", "arrays")
    return (
        imports,
        f"""\
    model = torch.onnx.export(part.eval(), arguments, dynamo=True, verbose=False).model_proto
    arrays = [tensor.contiguous().numpy() for tensor in arguments]
{run}""",
    )


def _onnx_file(runtime: Runtime) -> Code:
    return _in_a_session(runtime, "MODEL", "INPUTS.values()")


def _on_litert(runtime: Runtime, outputs: str) -> str:
    on_gpu = "litert.HardwareAccelerator.GPU | " if runtime.options["accelerator"] == "gpu" else ""
    in_float32 = bool(runtime.options["in_float32"])
    return _ON_LITERT.format(
        accelerators=f"{on_gpu}litert.HardwareAccelerator.CPU", in_float32=in_float32, outputs=outputs
    )


def _litert(runtime: Runtime) -> Code:
    return (
        ["import litert_torch", _LITERT_IMPORT],
        f"""\
    content = litert_torch.convert(part.eval(), arguments, **{dict(runtime.options["convert"])!r}).model_content()
    narrowed = {{}} if {bool(runtime.options["convert"].get("enable_x64"))} else {{torch.int64: torch.int32}}
    arrays = {{f"args_{{at}}": x.to(narrowed.get(x.dtype, x.dtype)).numpy() for at, x in enumerate(arguments)}}
{_on_litert(runtime, 'sorted(names["outputs"], key=lambda name: int(name.rpartition("_")[2]))')}""",
    )


def _tflite_file(runtime: Runtime) -> Code:
    run = _on_litert(runtime, 'names["outputs"]').replace("arrays[name]", "arrays[names['inputs'].index(name)]")
    return [_LITERT_IMPORT], f"    content, arrays = MODEL.read_bytes(), list(INPUTS.values())\n{run}"


_FOR_MODULES: dict[str, Callable[[Runtime], Code]] = {
    "eager": _eager,
    "compiled": _compiled,
    "executorch": _executorch,
    "onnxruntime": _onnxruntime,
    "litert": _litert,
}


def _in_order(imports: list[str]) -> str:
    own = [line for line in imports if line.split()[1] in sys.stdlib_module_names]
    groups = (own, [line for line in imports if line not in own])
    return "\n\n".join("\n".join(sorted(group, key=lambda line: (line[0] == "f", line))) for group in groups)


def _versions(packages: list[str]) -> dict[str, str]:
    found = {}
    for package in packages:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def _dict_source(entries: dict[str, Any]) -> str:
    return "{\n" + "".join(f"    {key!r}: {value!r},\n" for key, value in entries.items()) + "}"
