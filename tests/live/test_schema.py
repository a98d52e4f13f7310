import json
import subprocess

import dump_builder as w
import pytest
import torch
from documents import ROOT
from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
from executorch.exir._serialize._program import deserialize_pte_binary

import inspector
from inspector.io.source import Source
from inspector.profiling.memory import memory
from inspector.runtimes.executorch.program.reader import Program
from inspector.runtimes.loading import open_program


def test_the_committed_bindings_are_current(tmp_path):
    flags = ["--python", "--gen-onefile", "--gen-all", "--gen-object-api"]
    subprocess.run(["flatc", *flags, "-o", tmp_path, ROOT / "schema" / "etdump.fbs"], check=True)
    name = "etdump_generated.py"
    assert (tmp_path / name).read_text() == (ROOT / "tests" / "support" / "bindings" / name).read_text(), (
        "run make bindings"
    )


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests" / "data" / "flows").glob("*/model.pte")), ids=lambda path: path.parent.name
)
def test_a_program_reads_as_executorch_reads_it(path):
    ours = Program(Source.at(path, "program")).methods
    for plan in deserialize_pte_binary(path.read_bytes()).program.execution_plan:
        method = ours[plan.name]
        assert (list(method.inputs), list(method.outputs)) == (plan.inputs, plan.outputs)
        for mine, theirs in zip(method.instructions, plan.chains[0].instructions, strict=True):
            call = theirs.instr_args
            assert list(mine.arguments) == call.args
            if hasattr(call, "op_index"):
                assert mine.name.startswith(plan.operators[call.op_index].name)
        for mine, theirs in zip(method.values, plan.values, strict=True):
            if hasattr(tensor := theirs.val, "sizes"):
                place = tensor.allocation_info
                assert (list(mine.shape), mine.address) == (
                    tensor.sizes,
                    place and (place.memory_id, place.memory_offset),
                )
                assert mine.is_constant == (tensor.data_buffer_idx > 0 and place is None)


def test_executorch_reads_what_our_schema_writes():
    logged = w.value("Tensor", 3, tensor=w.tensor(4, [2, 5], [5, 1], offset=64))
    data = w.dump(w.block(w.span("x", 7, 9, 3), logged, w.allocation(1, 99), bundledInputIndex=2, allocators=[]))
    (block,) = deserialize_from_etdump_flatcc(data).run_data
    span, value, allocation = block.events
    assert (block.name, block.bundled_input_index) == ("Execute", 2)
    assert (span.profile_event.instruction_id, span.profile_event.end_time) == (3, 9)
    assert (value.debug_event.debug_entry.tensor.sizes, value.debug_event.debug_entry.tensor.offset) == ([2, 5], 64)
    assert allocation.allocation_event.allocation_size == 99


def test_flatc_reads_what_capture_writes(tmp_path):
    inspector.capture(torch.nn.Sequential(torch.nn.Linear(4, 3)).bfloat16(), torch.ones(2, 4), tmp_path)
    flags = ["--json", "--strict-json", "--size-prefixed", "-o", tmp_path]
    subprocess.run(["flatc", *flags, ROOT / "schema" / "etdump.fbs", "--", tmp_path / "model.etdp"], check=True)
    value, name, call = json.loads((tmp_path / "model.json").read_text())["run_data"][0]["events"][:3]
    tensor = {"scalar_type": "BFLOAT16", "sizes": [2, 3], "strides": [3, 1], "offset": 0}
    assert value["debug_event"]["debug_entry"]["tensor"] == tensor
    assert (name["profile_event"]["name"], call["profile_event"]["name"]) == ("Linear@0", "MODULE_CALL")


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/data/[fl]*/*/model.pte")), ids=lambda path: path.parent.name)
def test_memory_totals_are_those_of_executorchs_reader(path):
    file = deserialize_pte_binary(path.read_bytes())
    found = memory(open_program(path))
    totals, tensors = found.table("kind").set_index(["method", "kind"])["bytes"], found.tensors
    for plan in file.program.execution_plan:
        if plan.name in found.arenas:
            assert totals[plan.name, "arena"] == sum(plan.non_const_buffer_sizes[1:])
            stored = (value.val for value in plan.values if hasattr(value.val, "sizes"))
            stored = (one for one in stored if not (one.extra_tensor_info and one.extra_tensor_info.location))
            buffers = {one.data_buffer_idx for one in stored if one.data_buffer_idx and one.allocation_info is None}
            own = tensors[(tensors["method"] == plan.name) & (tensors["location"] == "program")]
            padding = sum(len(file.program.constant_buffer[index].storage) for index in buffers) - own["bytes"].sum()
            assert 0 <= padding <= 16 * len(buffers)
    if file.named_data and len(found.arenas) == 1:
        assert tensors.query("location == 'delegate'")["bytes"].sum() == sum(map(len, file.named_data.buffers))
