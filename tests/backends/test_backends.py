import json
import math

import dump_builder as w
import pytest
import torch
from backend_events import QUALCOMM, VULKAN, call, inside
from cases import load, members, rewrite_record

import inspector
from inspector import InspectorError, InspectorWarning


def profile(*events, **options):
    return inspector.load(call(*events), **options).profile(unit=options.get("tick_unit", "us")).set_index("name")


def test_vulkans_shaders_stay_off_the_hosts_clock_even_where_they_would_fit_it():
    rows = profile(*VULKAN)
    assert rows["self_time"].dropna().tolist() == [1, 6.5, 1.5, 1]
    assert rows.loc["conv2d_pw #4", ["op", "backend", "clock", "unit", "mean"]].tolist() == [
        *("conv2d_pw", "VulkanBackend", "backend", "us", 3)
    ]
    assert rows.loc["add_float_7", "metadata"]["local_workgroup"] == (4, 4, 1)


def test_qualcomms_sizes_and_counts_are_never_times():
    rows = profile(*QUALCOMM)
    assert rows[["unit", "mean"]].values.tolist()[:3] == [["us", 7], ["bytes", 4096], ["cycles", 50]]
    assert rows["self_time"].sum() == 10
    with pytest.warns(InspectorWarning, match="3 events are not on the run's clock"):
        assert inspector.load(call(*QUALCOMM)).profile(by="backend", unit="us")["self_time"].tolist() == [9, 1]


def test_ethos_us_events_nest_in_cycles_and_a_rate_makes_them_time():
    events = w.span("+EthosUBackend::execute()runNPU", 2000, 7000, 0), w.span("EthosUBackend::execute()", 1000, 8000, 0)
    rows = profile(*events, tick_unit="cycles")
    assert rows[["op", "backend", "self_time"]].values.tolist()[0] == ["runNPU", "EthosUBackend", 5000]
    assert rows["self_time"].tolist()[1:] == [2000, 2000, 1000]
    assert inspector.load(call(*events), clock_rate=1e6).runs()[["duration", "unit"]].values.tolist() == [[10, "ms"]]


def test_any_other_backend_comes_through_and_can_be_taught(command, tmp_path):
    event = inside("npu:0", 0, 600, b"\x07")
    assert profile(event).loc["npu:0", ["metadata", "self_time"]].tolist() == [b"\x07", 0.6]
    (tmp_path / "a.etdp").write_bytes(call(event))
    assert json.loads(command("profile", tmp_path, "--format", "json")[1])[0]["metadata"] == "07"
    inspector.extend.register_backend(
        "Npu", signature="^npu:", parse_metadata=list, to_nanoseconds=lambda _, ticks: ticks * 5
    )
    row = profile(event).loc["npu:0"]
    assert (row["metadata"], row["mean"], row["backend"], math.isnan(row["self_time"])) == ([7], 3, "Npu", True)


@pytest.fixture
def mapped(copy_of):
    """four_outputs_xnnpack as if of a backend with a delegate map, which logs two tensors from inside."""
    folder = copy_of("four_outputs_xnnpack")
    trunk, scores = (load("four_outputs_xnnpack").reference(f"aten_linear_default{end}") for end in ("", "_1"))
    entry = {"name": "Npu", "delegate_map": {"0": [1, 2], "scores": [3], "trunk": [1]}}
    rewrite_record(folder, {"delegate_map": json.dumps({"forward": {"0": entry}}).encode()})
    buffer = (folder / "debug.bin").read_bytes()
    (folder / "debug.bin").write_bytes(
        buffer + (scores + 1).numpy().tobytes() + (trunk.T * 50).round().char().contiguous().numpy().tobytes()
    )
    root = w.unpack(folder / "model.etdp")
    events = root.runData[-1].events
    for event, identifier in zip(events, (0, "scores"), strict=False):
        vars(event.profileEvent).update(
            delegateDebugIdStr=None if identifier == 0 else identifier, delegateDebugIdInt=0 if identifier == 0 else -1
        )
    for identifier, tensor in (
        ("scores", w.tensor(6, [2, 8], [8, 1], len(buffer))),
        ("trunk", w.tensor(1, [8, 2], [2, 1], len(buffer) + 64)),
    ):
        events.insert(0, w.value("Tensor", 0, tensor=tensor))
        events[0].debugEvent.delegateDebugIdStr = identifier
    (folder / "model.etdp").write_bytes(w.pack(root))
    assert "Npu" in members(folder)["delegate_map"].decode()
    return inspector.load(folder)


def test_a_delegate_map_ties_events_by_number_or_by_name(mapped):
    rows = mapped.profile().set_index("name")
    assert rows.loc["0", ["node", "inferred"]].tolist() == ["aten_relu_default", False]
    assert rows.loc["scores", "module"] == "scores"
    assert rows["node"].notna().sum() == 2


def test_tensors_from_inside_join_the_error_table(mapped):
    errors = mapped.errors()
    assert errors["kind"].tolist() == ["backend"] * 2 + ["delegate"] * 4
    assert errors[["module", "status"]].values.tolist()[:2] == [
        ["trunk", "needs a backend's transform"],
        ["scores", "compared"],
    ]
    assert errors["max_abs"][1] == pytest.approx(1)
    inspector.extend.register_backend("Npu", transform=lambda name, x: x.T / 50 if x.dtype == torch.int8 else x)
    assert mapped.errors()["max_abs"][0] <= 0.01


def test_xnnpacks_kernels_are_tied_only_where_they_can_be_counted():
    rows = load("cnn_xnnpack").profile().query("kind == 'backend'").set_index("name")
    assert rows.loc["Add (ND) #2", ["module", "inferred"]].tolist() == ["blocks.1", True]
    assert rows.filter(like="Transpose", axis=0)["module"].isna().all()


def test_runs_can_be_chosen_and_warm_up_skipped():
    dump = load("profile_only")
    durations = dump.runs()["duration"]
    assert dump.profile(warmup=5)["self_time"].sum() == pytest.approx(durations[5:].mean())
    assert dump.profile(runs=[0, 7, 9], warmup=1)["self_time"].sum() == pytest.approx(durations[[7, 9]].mean())
    with pytest.raises(InspectorError, match="no run of 20 is left"):
        dump.profile(warmup=20)


def test_modules_follow_the_tree(copy_of):
    folder = copy_of("profile_only")
    graph = "edge_dialect_exported_program/forward"
    rewrite_record(folder, {graph: members(folder)[graph].replace(b",blocks.0", b",blocks.10")})
    dump = inspector.load(folder)
    by_op, totals = dump.profile(), dump.profile(by="module", depth=2).set_index("module")["self_time"]
    own = by_op[by_op["module"].str.match(r"blocks\.1(\.|$)", na=False)]["self_time"].sum()
    assert totals["blocks.1"] == pytest.approx(own) == dump.profile(module="blocks.1")["self_time"].sum()
    assert dump.profile(by="shape")["self_time"].sum() == pytest.approx(totals.sum())
    assert (
        dump.profile(by="shape")
        .set_index(["op", "shape"])
        .loc[("aten.convolution.default", "float32[1, 8, 8, 8]"), "count"]
        == 80
    )
    with pytest.raises(InspectorError, match=r"nearest are blocks\.1"):
        dump.profile(module="block.1")


def test_allocations_by_allocator():
    allocators = [w.table("Allocator", name=name) for name in ("sram", "dram")]
    data = w.dump(w.block(w.allocation(1, 10), w.allocation(2, 5), w.allocation(1, 30), allocators=allocators))
    assert inspector.load(data).allocations().values.tolist() == [[0, "sram", 2, 40, 30], [0, "dram", 1, 5, 5]]
    assert load("cnn").allocations().empty


def test_the_findings_come_first(command, tmp_path):
    from cases import CORPUS

    out = " ".join(command("profile", CORPUS / "cnn_xnnpack")[1].split())
    for finding in (
        "3 runs, median",
        "times the median of the rest",
        "Loading took",
        "in 2 delegates",
        "mean in (model), from make_corpus.py:29",
        "assumed to be ns",
        "inflates",
    ):
        assert finding in out
    assert "Note" not in command("profile", CORPUS / "profile_only", "--tick-unit", "ns", "--runs", "1,3-5")[1]
    (tmp_path / "a.etdp").write_bytes(w.dump(w.block(*w.kernel(0, "add.out", 0, 0), w.span("Method::execute", 0, 0))))
    assert "every time is zero" in command("profile", tmp_path)[1]


def with_backend(copy_of, backend, identifiers, *events):
    """A real capture whose delegate is made out to be another backend's, with these events inside."""
    folder = copy_of("four_outputs_xnnpack")
    delegates = {"forward": {"0": {"name": backend, "delegate_map": identifiers}}}
    rewrite_record(folder, {"delegate_map": json.dumps(delegates).encode()})
    return inspector.load(call(*events), record=folder / "model.etrecord")


def shader(kernel, node, argument="1.0"):
    operator = f'{{"name": "op", "args": [{argument}], "delegate_node_id": {node}}}'
    return inside(f'{{"operator": {operator}, "kernel_name": "{kernel}", "dispatch_id": {node}}}', 0, 10)


def test_vulkans_shaders_are_tied_by_their_node_ids_even_where_they_are_not_json(copy_of):
    events = shader("linear", 0), shader("clamp", 1, argument="-inf"), inside('{Blit_Float, "dispatch_id": 3}', 0, 10)
    rows = with_backend(copy_of, "VulkanBackend", {"0": [1], "1": [2]}, *events).profile().set_index("name")
    assert rows.loc[["linear #0", "clamp #1"], "node"].tolist() == ["aten_linear_default", "aten_relu_default"]
    assert rows.loc["Blit_Float #3", ["op", "clock"]].tolist() == ["Blit_Float", "backend"]


def test_more_ids_than_the_map_has_is_a_warning(copy_of):
    dump = with_backend(copy_of, "VulkanBackend", {"0": [1]}, shader("linear", 0), shader("clamp", 1))
    with pytest.warns(InspectorWarning, match="VulkanBackend wrote 1 more ids in instruction 0 than the 1 in"):
        dump.profile()


@pytest.mark.parametrize(("identifiers", "inferred"), [({"aten_relu_default@0": [2]}, False), ({}, True)])
def test_qualcomms_events_are_tied_by_the_map_or_else_by_name(identifiers, inferred, copy_of):
    event = inside(name := "aten_relu_default:OpId_60 (cycles)", 0, 50)
    row = with_backend(copy_of, "QnnBackend", identifiers, event).profile().set_index("name").loc[name]
    assert row[["node", "inferred", "unit"]].tolist() == ["aten_relu_default", inferred, "cycles"]


def test_core_ml_counts_nanoseconds_of_its_own(copy_of):
    event = inside("linear_0:ios16.linear", 1000, 4000, b'{"preferredComputeUnit": "ANE"}')
    row = with_backend(copy_of, "CoreMLBackend", {}, event).profile(unit="us").iloc[0]
    assert row[["op", "clock", "unit", "mean"]].tolist() == ["ios16.linear", "backend", "us", 3]
    assert row["metadata"] == {"preferredComputeUnit": "ANE"}


def test_nxps_cycles_are_not_the_hosts(copy_of):
    events = inside(0, 0, 700, b"\x05"), inside(1, 700, 900, b"\x00")
    rows = with_backend(copy_of, "NeutronBackend", {"0": [1], "1": []}, *events).profile()
    assert rows[["op", "unit", "mean"]].values.tolist()[:2] == [
        *(["Neutron kernel 5", "NPU cycles", 700], ["profiling", "NPU cycles", 200])
    ]
    assert rows["node"][0] == "aten_linear_default"
