"""Run a model on the real ExecuTorch runtime and keep its dump, with the truth about it.

Needs torch==2.13.0 and executorch==1.5.1 (older wheels are built without the event tracer).
"""

import copy
import json
import math
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn
from torch.utils._pytree import tree_leaves


@dataclass
class Case:
    """One capture. The record always describes `methods`; the device runs them with `fault` applied."""

    about: str
    methods: dict[str, nn.Module]
    runs: list[tuple[str, tuple]]
    xnnpack: bool = False
    int8: bool = False
    dynamic_int8: bool = False
    dynamic_shapes: tuple | None = None
    fault: Callable[[nn.Module], None] | None = None
    culprits: list[str] = field(default_factory=list)
    first_nonfinite: str | None = None
    buffer_bytes: int = 64 << 20
    representative_inputs: bool = True
    record: bool = True
    malformed: bool = False
    control_flow: bool = False
    clipped: str | None = None


def quantize(model: nn.Module, inputs: tuple, dynamic: bool) -> nn.Module:
    import executorch.kernels.quantized  # noqa: F401  (registers the out variants)
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xq.get_symmetric_quantization_config(is_per_channel=dynamic, is_dynamic=dynamic)
    quantizer = xq.XNNPACKQuantizer().set_global(config)
    observed = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
    observed(*inputs)
    return convert_pt2e(observed)


def narrow_range(quantized: torch.fx.GraphModule, module: str) -> None:
    """Miscalibrate the quantizer that follows `module`: its range becomes a quarter of what is needed."""
    for node in quantized.graph.nodes:
        if node.target != torch.ops.quantized_decomposed.quantize_per_tensor.default:
            continue
        if any(path == module for path, _ in node.args[0].meta.get("nn_module_stack", {}).values()):
            for member in (node, *node.users):
                member.update_arg(1, member.args[1] / 4)
            quantized.recompile()
            return
    raise LookupError(f"no quantizer follows {module}")


@torch.no_grad()
def lower(case: Case, methods: dict[str, nn.Module]):
    programs = {}
    for name, model in methods.items():
        inputs = next(args for method, args in case.runs if method == name)
        model = quantize(model, inputs, case.dynamic_int8) if case.int8 or case.dynamic_int8 else model
        if case.clipped:
            narrow_range(model, case.clipped)
        programs[name] = torch.export.export(model, copy.deepcopy(inputs), dynamic_shapes=case.dynamic_shapes)
    return to_edge_transform_and_lower(
        programs,
        partitioner=[XnnpackPartitioner()] if case.xnnpack else [],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
        generate_etrecord=True,
    ).to_executorch()


def tensors_of(event) -> list:
    value = event.debug_event.debug_entry
    return value.tensor_list.tensors if value.tensor_list else [value.tensor] if value.tensor else []


def trim_unused_tail(path: Path, events: list) -> None:
    """The runtime writes its whole buffer; cut what no tensor refers to, so the corpus stays small."""
    tensors = [tensor for event in events if event.debug_event for tensor in tensors_of(event)]
    end = max(tensor.offset + 8 * math.prod(tensor.sizes) for tensor in tensors)
    os.truncate(path, min(end, path.stat().st_size))


def trim_zeros(path: Path) -> None:
    """Cuts a buffer's unused tail without reading the dump. A margin stays, since the last tensor may end in zeros."""
    os.truncate(path, min(path.stat().st_size, len(path.read_bytes().rstrip(b"\0")) + 4096))


def count_operator_outputs(events: list, delegate_outputs: dict[int, int]) -> int:
    """Non-empty tensors that a run's instructions produced. A delegate logs its inputs first."""
    count, pending = 0, []
    for event in events:
        if event.debug_event:
            pending += tensors_of(event)
        elif (name := event.profile_event.name) in ("OPERATOR_CALL", "DELEGATE_CALL"):
            if name == "DELEGATE_CALL":
                pending = pending[-delegate_outputs[event.profile_event.instruction_id] :]
            count += sum(math.prod(tensor.sizes) > 0 for tensor in pending)
            pending = []
    return count


def describe_dump(folder: Path, delegate_outputs: dict[int, int]) -> dict:
    """Facts about the dump as ExecuTorch's own decoder reads it."""
    runs = deserialize_from_etdump_flatcc((folder / "model.etdp").read_bytes()).run_data
    executions = [run.events for run in runs if run.name == "Execute"]
    wholes = [e.profile_event for events in executions for e in events if e.profile_event]
    times = [e.end_time - e.start_time for e in wholes if e.name == "Method::execute"]
    if (folder / "debug.bin").exists():
        trim_unused_tail(folder / "debug.bin", [event for events in executions for event in events])
    return {
        "mean_execute_ns": sum(times) / len(times),
        "operator_outputs_in_run_0": count_operator_outputs(executions[0], delegate_outputs),
    }


def shorten_source_paths(path: Path) -> None:
    """Stack traces in a record name absolute paths; keep the part that means the same everywhere."""
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path, "w") as target:
        for name, data in members.items():
            if data.startswith(b"{"):
                data = re.sub(rb"/[\w./+-]*/site-packages/", b"", data)
                data = re.sub(rb'(?<=")/[\w./+-]*/(?=\w+\.py)', b"", data)
            target.writestr(name, data)


def capture(case: Case, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    methods = {name: model.eval() for name, model in case.methods.items()}
    recorded = on_device = lower(case, copy.deepcopy(methods))
    if case.fault:
        with torch.no_grad():
            case.fault(methods["forward"])
        on_device = lower(case, methods)
        assert on_device.debug_handle_map == recorded.debug_handle_map, "the fault changed the graph"

    if case.record:
        record = recorded.get_etrecord()
        if case.representative_inputs:
            record.update_representative_inputs(case.runs[0][1])
        record.save(folder / "model.etrecord")
        shorten_source_paths(folder / "model.etrecord")

    program = Runtime.get().load_program(on_device.buffer, enable_etdump=True, debug_buffer_size=case.buffer_bytes)
    loaded = {name: program.load_method(name) for name in methods}
    # Copies both ways: a method may write to its inputs, and reuses the memory of its outputs.
    outputs = []
    for name, args in case.runs:
        flat = tree_leaves(copy.deepcopy(args))
        outputs.append([out.clone() if torch.is_tensor(out) else out for out in loaded[name].execute(flat)])
    buffer = folder / "debug.bin"
    program.write_etdump_result_to_file(str(folder / "model.etdp"), str(buffer) if case.buffer_bytes else None)
    if case.buffer_bytes:
        torch.save([args for _, args in case.runs], folder / "inputs.pt")
        torch.save(outputs, folder / "outputs.pt")

    truth = {
        "about": case.about,
        "executorch": version("executorch"),
        "executions": len(case.runs),
        "methods_run": [name for name, _ in case.runs] if len(methods) > 1 else list(methods),
        "culprits": case.culprits,
        "first_nonfinite": case.first_nonfinite,
        "clipped": case.clipped,
        "int8": case.int8 or case.dynamic_int8,
        "control_flow": case.control_flow,
        "malformed": case.malformed,
    }
    if not case.malformed:
        truth |= describe_dump(folder, on_device.instruction_id_to_num_outs_map[case.runs[0][0]])
    elif case.buffer_bytes:  # no decoder says where its tensors end
        trim_zeros(buffer)
    (folder / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")


def main(cases: dict[str, Callable[[], Case]]) -> None:
    import argparse

    parser = argparse.ArgumentParser(description="Capture the named cases into FOLDER/<case>/.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=cases, metavar="case", help=", ".join(cases))
    args = parser.parse_args()
    for name in args.names:
        torch.manual_seed(0)
        try:
            capture(cases[name](), args.folder / name)
            print("captured", name, flush=True)
        except Exception as error:
            print("FAILED", name, type(error).__name__, str(error)[:300], flush=True)
