"""Lowers and runs a case of `bugs.py`, and keeps it only if eager torch confirms what its truth says."""

import argparse
import copy
import json
import os
import shutil
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from capture import quantize, shorten_source_paths, trim_zeros
from executorch.devtools import BundledProgram, generate_etrecord
from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from flows import UNCHECKED, perceptron, xnnpack
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

CASES = {}
INCOMPARABLE = 9.0  # the distance between results whose shapes, NaNs or Infs differ


@dataclass
class Case:
    model: nn.Module
    example: tuple
    runs: list[tuple] | None = None  # what the caller meant, and inputs.pt holds; the example by default
    garble: Callable | None = None  # from a run's arguments to those that the device gets
    xnnpack: bool = False
    int8: bool = False
    grad: bool = False  # export with gradients on, so that a no_grad block stays in the graph
    dynamic_shapes: tuple | None = None
    passes: list | None = None  # the record has the graph before and after these
    late: Callable | None = None  # from one edge program to another, after the record has its graph
    config: dict = field(default_factory=dict)
    saved_late: bool = False  # the record is made after to_executorch()
    meant: nn.Module | None = None  # the witness, where it is not `model`
    references: str | None = None  # how the witness's outputs get into the record: "updated" or "bundled"
    buffer_bytes: int = 1 << 20
    tolerance: float = 1e-4  # a sound run is within it, and a faulty one beyond


def faulty(about, *stages, **truth):
    return registrar({"about": about, "verdict": "faulty", "stages": list(stages), **truth})


def sound(about):
    return registrar({"about": about, "verdict": "healthy"})


def registrar(truth):
    def register(make):
        CASES[make.__name__] = make, truth
        return make

    return register


class Rewrite(ExportPass):
    """Replaces each call of `op` by `change(emit, *arguments)`; `emit(*arguments, op=op)` adds a call."""

    def __init__(self, op, change):
        super().__init__()
        self.op, self.change = op, change

    def call_operator(self, op, args, kwargs, meta):
        call = super().call_operator
        if op != self.op:
            return call(op, args, kwargs, meta)
        return self.change(lambda *arguments, op=op: call(op, arguments, kwargs, meta), *args)


class Overlap(MemoryPlanningPass):
    """Plans as usual, then moves two results to the arena's end, the intruder `shift` bytes into the victim."""

    def __init__(self, victim, intruder, shift=0):
        super().__init__()
        self.shifts = {victim: 0, intruder: shift}

    def run(self, graph_module, graph_signature=None):
        result = super().run(graph_module, graph_signature)
        nodes = {node.name: node for node in graph_module.graph.nodes}
        sizes = graph_module.meta["non_const_buffer_sizes"]
        end = sizes[1]
        for name, shift in self.shifts.items():
            (spec,) = tree_leaves(nodes[name].meta["spec"])
            spec.mem_offset = end + shift
            sizes[1] = max(sizes[1], spec.mem_offset + spec.allocated_memory)
        return result


def lower(case, runs, expected, path):
    """Saves the record, and returns the program's bytes."""
    model = copy.deepcopy(case.model).eval()
    model = quantize(model, case.example, dynamic=False) if case.int8 else model
    with torch.set_grad_enabled(case.grad):
        exported = torch.export.export(model, copy.deepcopy(case.example), dynamic_shapes=case.dynamic_shapes)
    partitioners = xnnpack() if case.xnnpack else []
    options = {"compile_config": UNCHECKED, "generate_etrecord": not case.saved_late}
    if case.late:
        edge = case.late(to_edge(exported, **options))
        for partitioner in partitioners:
            edge = edge.to_backend(partitioner)
    else:
        edge = to_edge_transform_and_lower(exported, case.passes, partitioners, **options)
    program = edge.to_executorch(ExecutorchBackendConfig(**case.config))
    if case.saved_late:
        generate_etrecord(str(path), edge, program)
    else:
        record = program.get_etrecord()
        if case.references == "bundled":
            tests = [MethodTestCase(*pair) for pair in zip(runs, expected, strict=True)]
            bundle = BundledProgram(program, [MethodTestSuite("forward", tests)])
            record.update_representative_inputs(bundle)
            record.update_reference_outputs(bundle)
        elif case.references == "updated":
            record.update_representative_inputs(runs[0])
            record.update_reference_outputs(expected)
        record.save(str(path))
    shorten_source_paths(path)
    return program.buffer


def run(case, runs, program, folder):
    """Writes the dump. Returns each run's outputs, or None for one that did not end."""
    loaded = Runtime.get().load_program(program, enable_etdump=True, debug_buffer_size=case.buffer_bytes)
    outputs, method = [], None
    for arguments in copy.deepcopy(runs):
        try:
            method = method or loaded.load_method("forward")
            given = case.garble(*arguments) if case.garble else arguments
            outputs.append([output.clone() for output in method.execute(given)])
        except RuntimeError as error:
            print("  the runtime raised:", str(error)[:120])
            outputs.append(None)
    buffer = folder / "debug.bin"
    loaded.write_etdump_result_to_file(str(folder / "model.etdp"), str(buffer) if case.buffer_bytes else None)
    if buffer.exists():
        trim_zeros(buffer)
    return outputs


def witness(case, runs, in_float32):
    """Each run's outputs in eager torch, or None for one that it refuses."""
    model, runs = copy.deepcopy(case.meant or case.model).eval(), copy.deepcopy(runs)
    if in_float32:
        model = model.float()
        runs = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, runs)
    outputs = []
    for arguments in runs:
        try:
            outputs.append([output.clone() for output in tree_leaves(model(*arguments))])
        except (IndexError, RuntimeError):
            outputs.append(None)
    return outputs


def distance(actual, expected):
    """The relative L2 error."""
    if actual.shape != expected.shape:
        return INCOMPARABLE
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    gap = actual.double() - expected.double() if actual.is_floating_point() else (actual - expected).double()
    error = gap.masked_fill(same, 0).norm() / expected.double().nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
    return float(error.nan_to_num(INCOMPARABLE, INCOMPARABLE))


@torch.no_grad()
def capture(make, truth, folder):
    torch.manual_seed(0)
    case = make()
    runs, stages = case.runs or [case.example], truth.get("stages", [])
    expected = witness(case, runs, in_float32=stages[:1] == ["precision"])
    program = lower(case, runs, expected, folder / "model.etrecord")
    outputs = run(case, runs, program, folder)
    distances = [
        distance(*pair)
        for device, eager in zip(outputs, expected, strict=True)
        if device and eager
        for pair in zip(device[-len(eager) :], eager, strict=True)  # mutated inputs come first
    ]
    worst, ended = max(distances, default=0), sum(output is not None for output in outputs)
    assert (ended < len(runs)) == ("failure" in stages), f"{ended} of {len(runs)} runs ended"
    assert (worst > case.tolerance) == (bool(stages) and "failure" not in stages), f"{worst:.2g} from eager"
    if "precision" in stages:
        assert all(output.isfinite().all() for output in tree_leaves(outputs)), "an output is not finite"

    (folder / "model.pte").write_bytes(program)
    torch.save(runs, folder / "inputs.pt")
    truth = truth | {"runs_ended": ended, "off_from_eager": float(f"{worst:.2g}") if distances else None}
    (folder / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")
    print("captured", folder.name, [output is not None for output in outputs], truth["off_from_eager"], flush=True)


def warm_up():
    """The first lowering imports and caches for seconds; after this one, no fork pays for that."""
    exported = torch.export.export(perceptron(), (torch.zeros(2, 16),))
    to_edge_transform_and_lower(exported, partitioner=xnnpack()).to_executorch()


def main():
    parser = argparse.ArgumentParser(description="Capture the named cases, or all, into FOLDER/<case>/.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="case", help=", ".join(CASES))
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    warm_up()
    failed = []
    for name in args.names or CASES:
        folder = args.folder / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if not (child := os.fork()):  # the runtime may abort
            try:
                capture(*CASES[name], folder)
            except Exception:
                print("FAILED", name, traceback.format_exc(limit=-2)[-600:], flush=True)
                os._exit(1)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            shutil.rmtree(folder)
            failed.append(name)
    sys.exit(f"not captured: {' '.join(failed)}" if failed else 0)
