import math
import subprocess
import sys

import dump_builder as w
import numpy as np
import pytest
from cases import CORPUS, GRAPH, LANGUAGE, load, rewrite_record

import inspector
from inspector import InspectorError, InspectorWarning


def self_times(*events, **options):
    profile = inspector.load(w.dump(w.block(*events))).profile(unit="ns", **options)
    return dict(zip(profile["name"], profile["self_time"], strict=True))


def inside(name, start, end):
    return w.span(None, start, end, 0, delegateDebugIdStr=name)


def test_percentiles_are_those_of_the_raw_events():
    blocks = w.unpack(CORPUS / "profile_only" / "model.etdp").runData
    spans = [event.profileEvent for block in blocks for event in block.events]
    kernel = b"native_call_convolution.out", 2
    times = [span.endTime - span.startTime for span in spans if (span.name, span.instructionId) == kernel]
    row = load("profile_only").profile(unit="us").set_index("instruction").loc[2]
    assert row[["op", "module", "source", "count"]].tolist() == [
        *("aten.convolution.default", "blocks.0.conv1", "make_corpus.py:17", 20)
    ]
    expected = [*np.percentile(times, [10, 50, 90]), np.mean(times), min(times), max(times)]
    assert row[["p10", "p50", "p90", "mean", "min", "max"]].tolist() == pytest.approx(np.array(expected) / 1000)


def test_nested_events_count_once_and_what_they_leave_has_its_own_row():
    assert self_times(
        inside("copy", 12, 15),
        inside("compute", 15, 25),
        inside("execute", 11, 28),
        w.span("DELEGATE_CALL", 10, 30, 0),
        *w.kernel(1, "add.out", 32, 40),
        w.span("Method::execute", 5, 45),
    ) == {
        "copy": 3,
        "compute": 10,
        "execute": 4,
        "DELEGATE_CALL": 3,
        "native_call_add.out": 8,
        "framework overhead": 12,
    }


def test_events_that_partly_overlap_share_no_tick():
    times = self_times(
        inside("a", 0, 6), inside("b", 4, 9), w.span("DELEGATE_CALL", 0, 10, 0), w.span("Method::execute", 0, 10)
    )
    assert times == {"a": 6, "b": 3, "DELEGATE_CALL": 1, "framework overhead": 0}


def test_an_event_on_another_clock_keeps_its_row_and_joins_no_sum():
    events = inside("gpu", 0, 9000), w.span("DELEGATE_CALL", 100, 130, 0), w.span("Method::execute", 100, 130)
    profile = inspector.load(w.dump(w.block(*events))).profile(unit="us").set_index("name")
    assert profile.loc["gpu", ["unit", "mean"]].tolist() == ["raw", 9000]
    assert math.isnan(profile.loc["gpu", "self_time"])
    assert profile["self_time"].sum() == 0.03


def test_a_32_bit_counter_wraps():
    times = self_times(
        inside("late", 2, 6), w.span("DELEGATE_CALL", 0xFFFFFFF0, 0x10, 0), w.span("Method::execute", 0xFFFFFFF0, 0x11)
    )
    assert times == {"late": 4, "DELEGATE_CALL": 28, "framework overhead": 1}


def test_a_clock_that_steps_back_gives_no_number():
    with pytest.warns(InspectorWarning, match="steps backwards"):
        times = self_times(*w.kernel(0, "add.out", 2**40, 5), w.span("Method::execute", 0, 9))
    assert all(map(math.isnan, times.values()))


def test_units():
    data = w.dump(w.block(w.span("Method::execute", 0, 2000)))
    assert [inspector.load(data).runs(unit=unit)["duration"][0] for unit in ("ns", "µs", "MS", "s")] == pytest.approx(
        [2000, 2, 2e-3, 2e-6]
    )
    assert inspector.load(data, tick_unit="us").profile()[["unit", "mean"]].values.tolist() == [["ms", 2]]
    in_cycles = inspector.load(data, tick_unit="cycles")
    assert in_cycles.profile()[["unit", "mean"]].values.tolist() == [["cycles", 2000]]
    with pytest.raises(InspectorError, match="clock rate is unknown"):
        in_cycles.profile(unit="ms")


def test_a_failed_run_is_listed_but_not_averaged():
    finished = w.block(*w.kernel(0, "add.out", 0, 4), *w.kernel(1, "mul.out", 4, 9), w.span("Method::execute", 0, 10))
    dump = inspector.load(w.dump(finished, w.block(*w.kernel(0, "add.out", 0, 99))))
    assert dump.runs()["complete"].tolist() == [True, False]
    with pytest.warns(InspectorWarning, match="run 1 did not finish"):
        assert dump.profile(unit="ns")["self_time"].tolist() == [4, 5, 1]


@pytest.mark.parametrize("by", ["op", "op_type", "module", "backend"])
@pytest.mark.parametrize("name", ["two_methods", "cond", "loop", "cnn_xnnpack"])
def test_the_dump_alone_adds_up_to_each_methods_run(name, by):
    dump = inspector.load(CORPUS / name / "model.etdp")
    totals = dump.profile(by=by).groupby("method", dropna=False)[["self_time", "share"]].sum()
    assert len(totals) == (2 if name == "two_methods" else 1)
    assert totals["self_time"].tolist() == pytest.approx(dump.runs().groupby("method", dropna=False)["duration"].mean())
    assert totals["share"].tolist() == pytest.approx([1] * len(totals))


def test_a_loops_passes_add_up_within_a_run():
    row = load("loop").profile(unit="ns").set_index("op").loc["aten.tanh.default"]
    events = load("loop").events()
    assert row["count"] == 3
    assert (
        row["p50"] == events[(events["instruction"] == 3) & (events["name"] == "native_call_tanh.out")]["ticks"].sum()
    )


def test_timings_need_no_buffer_and_no_weights(copy_of):
    folder = copy_of("cnn")
    (folder / "debug.bin").unlink()
    rewrite_record(folder, {f"{GRAPH}_state_dict": b"spoilt"})
    assert "blocks.1.conv2" in set(inspector.load(folder).profile(by="module")["module"])


def test_timings_import_neither_torch_nor_matplotlib():
    script = (
        "import sys; from inspector.cli.main import main\n"
        "assert main(['profile', sys.argv[1]]) == main(['info', sys.argv[1]]) == 0\n"
        "assert not {'torch', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, CORPUS / "cnn"], check=True, capture_output=True)


def test_a_method_that_the_warm_up_uses_up_is_named():
    with pytest.warns(inspector.InspectorWarning, match="no run of decode is left"):
        assert set(load("two_methods").profile(warmup=1)["method"]) == {"encode"}


def test_one_stall_makes_no_hot_spot():
    def run(stall):
        events = [*w.kernel(0, "add.out", 0, 10 + stall), *w.kernel(1, "mm.out", 10 + stall, 110 + stall)]
        return w.block(*events, w.span("Method::execute", 0, 110 + stall))

    profile = inspector.load(w.dump(run(0), run(9000), run(0))).profile(by="op_type", unit="ns")
    assert profile["self_p50"].tolist()[:2] == [100, 10]
    assert profile["self_time"].tolist()[:2] == [100, 3010]


def test_a_kernels_time_leaves_out_its_wrappers():
    events = w.span("native_call_add.out", 12, 18, 0), w.span("OPERATOR_CALL", 10, 20, 0)
    assert sorted(self_times(*events, w.span("Method::execute", 0, 20)).values()) == [6, 14]


def test_kernels_that_read_only_constants_are_foldable():
    profile = inspector.load(LANGUAGE / "two_methods").profile().query("kind == 'kernel'")
    foldable = profile.groupby("op")["foldable"].all()
    assert foldable["aten.arange.start_step"]
    assert not foldable["aten.embedding.default"]
    assert not profile.query("op == 'aten.index_put.default'")["foldable"].any()


def test_fallbacks_are_grouped_by_what_the_model_calls():
    dump = inspector.load(CORPUS / "gpt_xnnpack")
    by_op, fallbacks = dump.profile(), dump.profile(by="fallback")
    (attention,) = fallbacks[fallbacks["op"] == "scaled_dot_product_attention"].to_dict("records")
    assert (attention["calls"], "attn_implementation" in attention["remedy"]) == (2, True)
    assert fallbacks["reason"].isna().all()  # a dump does not have those
    assert fallbacks["self_time"].sum() == pytest.approx(by_op["self_time"][by_op["kind"] == "kernel"].sum())
    assert fallbacks["self_p50"].is_monotonic_decreasing
    with pytest.raises(InspectorError, match="none is a fallback's"):
        inspector.load(CORPUS / "gpt").profile(by="fallback")
