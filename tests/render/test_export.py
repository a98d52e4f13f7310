import io
import json

import dump_builder as w
import pandas as pd
import pytest
from backend_events import QUALCOMM, VULKAN, call, inside
from cases import CORPUS, load
from model_explorer import node_data_builder as explorer

import inspector


@pytest.fixture
def trace(command, tmp_path):
    def export(source, *options):
        if isinstance(source, bytes):
            (tmp_path / "a.etdp").write_bytes(source)
            source = tmp_path / "a.etdp"
        assert command("export", source, "-o", tmp_path / "trace.json", *options)[0] == 0
        events = json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]
        ends = {}
        for event in (event for event in events if event["ph"] == "X"):
            start, stack = round(event["ts"] * 1000), ends.setdefault(event["tid"], [])
            while stack and stack[-1] <= start:
                stack.pop()
            end = start + round(event["dur"] * 1000)
            assert not stack or end <= stack[-1], "slices of one thread must nest"
            stack.append(end)
        return pd.json_normalize([event for event in events if event["ph"] != "M"])

    return export


@pytest.mark.parametrize("name", ["cnn_xnnpack", "loop", "two_methods"])
def test_a_trace_nests_and_has_the_profiles_times(name, trace):
    slices, dump = trace(CORPUS / name), load(name)
    assert slices[slices["cat"] == "run"]["dur"].tolist() == pytest.approx(dump.runs(unit="us")["duration"].tolist())
    kernels = dump.profile().query("kind == 'kernel'")
    assert (slices["cat"] == "kernel").sum() == kernels["count"].sum()
    assert set(slices[slices["cat"] == "kernel"]["args.module"].dropna()) == set(kernels["module"].dropna())


def test_other_clocks_counts_and_overlaps_get_tracks_of_their_own(trace):
    slices = trace(call(*VULKAN)).set_index("name")
    assert slices.loc["add_float_7", ["ts", "dur"]].tolist() == [3, 0.5]
    assert slices.loc["add_float_7", "tid"] != slices.loc["ETVK_EXECUTE", "tid"]
    assert trace(call(*QUALCOMM)).set_index("name").loc["spill (bytes)", ["ph", "args.value"]].tolist() == ["i", 4096]
    assert trace(call(inside("a", 0, 600), inside("b", 400, 900)))["tid"].nunique() == 2


def test_a_trace_unrolls_a_wrapping_counter(trace):
    data = w.dump(w.block(*w.kernel(0, "add.out", 4, 12), w.span("Method::execute", 0xFFFFFFF0, 0x10)))
    assert trace(data, "--clock-rate", "1e6")[["ts", "dur"]].values.tolist() == [[0, 32], [20, 8]]


@pytest.mark.parametrize("column", ["introduced", "self_time"])
def test_node_data_is_what_model_explorers_classes_write(column, command, tmp_path):
    command("export", CORPUS / "fault_channel", "--to", "model-explorer", "--column", column, "-o", tmp_path / "d.json")
    ours = json.loads((tmp_path / "d.json").read_text())["forward"]
    results = {node: explorer.NodeDataResult(**result) for node, result in ours["results"].items()}
    gradient = [explorer.GradientItem(**stop) for stop in ours["gradient"]]
    model = explorer.ModelNodeData({"forward": explorer.GraphNodeData(results, ours["name"], gradient=gradient)})
    assert ours.items() <= json.loads(model.to_json_string())["forward"].items()
    frame = load("fault_channel").errors() if column == "introduced" else load("fault_channel").profile()
    assert (
        results["aten_convolution_default_2"].value == frame.set_index("node").loc["aten_convolution_default_2", column]
    )


@pytest.mark.parametrize("table", ["profile", "errors", "events", "nodes", "runs"])
def test_parquet_keeps_every_row_and_number(table, command, tmp_path):
    assert command("export", CORPUS / "gpt_xnnpack", "--table", table, "-o", tmp_path / "t.parquet")[0] == 0
    numbers = getattr(load("gpt_xnnpack"), table)().select_dtypes("number")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "t.parquet")[numbers.columns], numbers)


def test_an_export_never_replaces_its_input(command, copy_of):
    folder = copy_of("nan")
    assert "is one of the files being read" in command("export", folder, "-o", folder / "model.etdp")[2]


def test_time_plots():
    dump = load("cnn_xnnpack")
    breakdown, timeline = inspector.plot.breakdown(dump.profile(), depth=1), inspector.plot.timeline(dump, 1)
    for figure in (breakdown, timeline):
        figure.savefig(io.BytesIO())
    assert sum(bar.get_width() for bar in breakdown.axes[0].patches) == pytest.approx(dump.profile()["self_p50"].sum())
    assert breakdown.axes[0].get_xlabel() == "median self time, ms"
    assert timeline.axes[0].get_xlim()[1] == pytest.approx(dump.runs()["duration"][1])


@pytest.mark.parametrize(("name", "remedy"), [("errors.CSV", "--format csv"), ("errors.json", ".parquet")])
def test_a_table_is_never_answered_with_a_trace(name, remedy, command, tmp_path):
    status, _, message = command("export", CORPUS / "cnn", "--table", "errors", "-o", tmp_path / name)
    assert (status, remedy in message, list(tmp_path.iterdir())) == (2, True, [])
