"""The report, in headless Chromium, and the summaries that notebooks show."""

import html
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from browsing import chromium
from cases import CASES, CORPUS, FIELD, FLOWS, LANGUAGE, edit_nodes, load
from planting import at, plant
from playwright.sync_api import expect

import inspector
from inspector import reporting
from inspector.accuracy import closeup
from inspector.accuracy.tensor_summary import Contrast, summarise
from inspector.profiling.profile import module_labels
from inspector.render.html.charts import MOST_BARS
from inspector.render.html.tables import plotted, table_columns
from inspector.targets.toolchain import BuiltInTarget, Toolchain, ToolchainStep

HOSTILE = "</script><b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report or some HTML. Any console error, and any request but for the file itself, fails the test."""
    context, troubles = browser.new_context(viewport={"width": 1300, "height": 900}), []
    context.set_default_timeout(120_000)
    context.on("console", lambda message: message.type in ("error", "warning") and troubles.append(message.text))
    context.on("weberror", lambda error: troubles.append(str(error.error)))
    context.on(
        "request", lambda request: re.match("data:|blob:|.*/page.html$", request.url) or troubles.append(request)
    )

    def open_page(content, scheme="light"):
        path, page = tmp_path / "page.html", context.new_page()
        path.write_text(content, encoding="utf-8") if isinstance(content, str) else content.save(path)
        page.emulate_media(color_scheme=scheme)
        page.goto(path.as_uri())
        if not isinstance(content, str):
            page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    context.close()
    assert troubles == []


def column(page, title, within="#rows"):
    place = page.locator(f"{within} thead th").all_inner_texts().index(title)
    return page.locator(f"{within} tbody td:nth-child({place + 1})").all_inner_texts()


def page_of(report):
    with tempfile.TemporaryDirectory() as folder:
        report.save(path := Path(folder) / "page.html")
        return path.read_text(encoding="utf-8")


def parts(report, kind):
    pattern = f'<div data-part="{kind}"><script type="application/json">(.*?)</script>'
    return [json.loads(text) for text in re.findall(pattern, page_of(report))]


def test_choosing_sorting_and_searching(visit):
    page = visit(inspector.report(CORPUS / "fault_masked_xnnpack"))
    assert page.locator("h2").first.inner_text() == "Verdict"
    # The second culprit is a delegate of five layers, which has no one line.
    assert page.locator("#verdict dd[data-label=source]").all_inner_texts() == ["make_corpus.py:40"]
    expect(page.locator("#closeup h3")).to_have_text("linear in blocks.0.qkv, instruction 20")
    assert page.locator("#closeup .js-plotly-plot").count() == 3
    heights = page.locator("#closeup .js-plotly-plot").last.evaluate("chart => chart.layout.yaxis")
    assert (heights["type"], heights["range"][0]) == ("linear", 0)

    page.get_by_label("Search:").first.fill("blocks.1.ln2")
    expect(page.locator("#rows tbody tr")).to_have_count(3)
    assert set(column(page, "module")) == {"blocks.1.ln2"}

    bar = page.locator("#along .barlayer .trace").nth(1).locator(".point").last  # the last faulty one
    near_its_top = {"position": {"x": 5, "y": 20}, "force": True}  # on a log axis, a bar has no foot
    page.locator("nav button", has_text="Errors").click()
    bar.hover(**near_its_top)
    expect(page.locator("#along .hoverlayer")).to_contain_text("aten_linear_default_8: faulty")
    bar.click(**near_its_top)
    expect(page.locator("#closeup h3")).to_have_text(re.compile("^delegate .*instruction 62"))
    expect(page.locator("#rows tr.chosen")).to_contain_text("aten_linear_default_8")

    page.locator("#rows th", has_text="introduced").click()
    expect(page.locator("#rows tbody tr").first).to_contain_text("blocks.0.qkv")
    shown = [float(text) for text in column(page, "introduced")]
    assert shown[:2] == [0.195, 0.00232]
    assert shown == sorted(shown, reverse=True)

    page.locator("#rows tbody tr").first.click()
    page.locator("#closeup button.chip", has_text="layer_norm").click()
    expect(page.locator("#closeup h3")).to_contain_text("layer_norm in blocks.0.ln1")
    page.locator("#verdict button").last.click()
    expect(page.locator("#closeup h3")).to_contain_text("delegate of 5 layers")


def test_a_name_from_a_file_stays_text(visit, copy_of):
    def rename(nodes):
        for node in nodes.values():
            node["metadata"] = {key: text.replace("blocks.0.conv2", HOSTILE) for key, text in node["metadata"].items()}

    edit_nodes(folder := copy_of("fault_channel"), rename)
    dump = inspector.load(folder)
    page = visit(inspector.report(dump, baseline=CORPUS / "cnn"), "dark")
    for place in ("#verdict", "#diff", "#rows", "#closeup h3", "#time .ytick >> text=script"):
        expect(page.locator(place)).to_contain_text(HOSTILE)
    page.get_by_label("Search:").nth(page.locator("#diff input").count()).fill(HOSTILE)
    expect(page.locator("#rows tbody tr")).to_have_count(1)
    assert page.locator("b").count() == 0
    assert HOSTILE in visit(dump.diagnose()._repr_html_()).inner_text("body")


def test_a_dump_alone_gives_a_profile(visit):
    page = visit(inspector.report(CORPUS / "profile_only" / "model.etdp"))
    assert page.locator("h2").all_inner_texts() == ["Time", "Not checked", "Files and runs"]
    assert "20 runs, median 1.46 ms" in page.inner_text("#time")
    assert "no tensors were logged" in page.inner_text("#unchecked")
    assert column(page, "op", "#time")[0] == "convolution.out"


def test_time_regroups_and_quantization_is_drawn(visit):
    page = visit(inspector.report(CORPUS / "cnn_int8_xnnpack"))
    page.get_by_label("Grouping").select_option("module, to depth 1")
    expect(page.locator("#time .ytick", has_text="blocks")).to_have_text(["blocks"])
    assert "off the rebuilt float model by 0.00185" in page.inner_text("#quantization")
    assert page.locator("#quantization .ytick").first.text_content() == "head"


def test_a_report_works_inside_a_notebook(visit):
    frame = visit(inspector.report(CORPUS / "nan")._repr_html_()).frame_locator("iframe")
    frame.locator("body[data-ready]").wait_for()
    assert "NaN or Inf reaches an output" in frame.locator("#verdict").inner_text()


@pytest.mark.filterwarnings("ignore::inspector.exceptions.InspectorWarning")
@pytest.mark.parametrize("name", CASES)
def test_every_capture_has_a_report_that_agrees_with_its_frames(name):
    dump = load(name)
    report = inspector.report(dump, quantization=False)
    (bars,) = parts(report, "bars")
    for view in bars["views"]:
        lengths = np.sum([one["values"] for one in view["series"]], 0)[:MOST_BARS]
        assert all(lengths[1:] <= lengths[:-1] * 1.001)  # they are rounded to four digits
    if CASES[name].has_record and dump.runs()["method"].nunique() == 1:
        by_op = pd.DataFrame(dump.profile())
        by_module = by_op.groupby(module_labels(by_op, None))["self_p50"].sum().rename({"": "(model)"})
        view = bars["views"][0]
        drawn = dict(zip(view["labels"], np.sum([one["values"] for one in view["series"]], 0), strict=True))
        if view["title"] == "module" and dump.profile()["phase"].nunique() < 2:
            named = {label: time for label, time in drawn.items() if not label.endswith(("other)", "others)"))}
            assert named == pytest.approx(by_module[list(named)].to_dict(), rel=1e-3)
    if not (CASES[name].has_record and CASES[name].has_tensors):
        assert parts(report, "operators") == []
        return
    assert parts(report, "operators")
    for shown in parts(report, "operators"):
        errors = dump.errors(shown["run"])
        assert len(shown["faulty"]) + shown["empty"] == len(errors)
        assert sum(shown["faulty"]) == errors["faulty"].sum()
        assert all(str(row) in shown["summaries"] for row in np.flatnonzero(shown["faulty"]))


def test_the_run_shown_is_the_one_with_the_fault(copy_of):
    dump = plant(copy_of("cnn"), "aten_convolution_default", at((0, 3, 2, 5), lambda value: value + 9), run=2)
    (shown,) = parts(inspector.report(dump), "operators")
    first = shown["summaries"]["0"]
    assert (shown["run"], first["wrong"], first["worst"][0]["texts"][0]) == (2, 1, "[0, 3, 2, 5]")
    assert (first["maps"][0]["block"], first["maps"][0]["cells"][1][2]) == ([2, 2], 100)
    assert shown["sources"]["0"] == ["x", "stem.weight", "stem.bias"]
    assert [shown["run"] for shown in parts(inspector.report(dump, run=-2), "operators")] == [1, 2]


def test_a_summary_is_small_and_loses_no_lone_error():
    expected = torch.rand(2, 64, 200, 300)
    actual = expected.clone()
    actual[1, 5, 199, 0] += 2
    actual[0, 9, 0, 299] = torch.nan
    kept = summarise(Contrast(actual, expected, actual != expected, {}))
    assert len(json.dumps([kept.maps, kept.errors, kept.values], allow_nan=False)) < 12_000
    cells = kept.maps[0]["cells"]
    assert (cells[-1][0], cells[0][-1], cells[1][1]) == (100, None, 0)
    assert sum(kept.errors["counts"]["device - reference"]) == expected.numel() - 1


def test_cells_sort_by_their_numbers_and_doubt_is_no_number():
    frame = pd.DataFrame({"error": [1.0001, np.nan, 1.0], "change": ["+1,200.0%", "-3.0%", "-"], "op": ["b", "a", "1"]})
    assert [column["ranks"] for column in table_columns(frame)] == [[2, None, 1], [2, 1, None], None]
    assert plotted(pd.Series([np.nan, np.inf, -np.inf, 0])) == [None, "Infinity", "-Infinity", 0]


@pytest.mark.parametrize(
    ("title", "texts", "ranks"),
    [
        ("bytes", ["12.3 kB", "132 B", "unknown", "1,000 kB", "2 MB"], [2, 1, None, 3, 4]),
        ("clipped", ["0.1%", "<0.1%", "0.0%", "12.0%"], [3, 2, 1, 4]),
        ("module", ["1.2", "1.10"], None),
    ],
)
def test_sizes_and_small_shares_sort_as_numbers_and_names_do_not(title, texts, ranks):
    assert table_columns(pd.DataFrame({title: texts}))[0]["ranks"] == ranks


def test_warnings_of_loading_are_on_the_page():
    with pytest.warns(inspector.InspectorWarning, match="salvaged"):
        dump = load("half")
    assert re.search("Warning: .*salvaged", page_of(inspector.report(dump)))


def test_the_command(command, copy_of, tmp_path):
    folder, page = copy_of("fault_channel"), tmp_path / "page.html"
    assert command("report", folder, "--baseline", CORPUS / "cnn", "-o", page)[:2] == (0, f"{page}\n")
    assert "Diff against cnn/model.etdp" in page.read_text(encoding="utf-8")
    status, _, error = command("report", folder, "-o", folder / "debug.bin")
    assert (status, "one of the files being read" in error) == (2, True)
    status, _, error = command("report", folder, "--run", 9, "-o", page)
    assert (status, "none numbered 9" in error) == (2, True)
    assert command("report", folder / "model.etdp", "-o", page)[0] == 0
    assert "give --record and --buffer" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: load("cnn"), "3 runs, times in ms"),
        (lambda: load("fault_channel").diagnose(), "convolution in blocks.0.conv2"),
        (lambda: inspector.compare(torch.ones(3), torch.zeros(3)), "The worst elements"),
        (lambda: inspector.compare({"a": 1.0, "b": 2.0}, {"a": 1.0}), "1 of 2 tensors agree"),
        (lambda: inspector.diff(load("cnn"), load("cnn_xnnpack")), "moved to another backend"),
    ],
)
def test_summaries_take_their_colour_from_the_notebook(visit, make, words):
    page = visit(f'<meta charset="utf-8"><div style="color: rgb(1, 2, 3)">{make()._repr_html_()}')
    expect(page.get_by_text(words)).to_have_css("color", "rgb(1, 2, 3)")
    expect(page.locator("td, span").last).to_have_css("color", "rgb(1, 2, 3)")
    assert page.locator("script").count() == 0


def test_the_close_up_shows_where_a_nan_starts_and_what_made_it(command):
    (shown,) = parts(inspector.report(CORPUS / "nan"), "operators")
    start = shown["summaries"][str(shown["first"])]
    assert start["nonfinite"] == load("nan").tensor("log").isnan().sum() == 5
    assert all(float(text) < 0 for text in start["broken"][-1]["texts"])  # what the logarithm was taken of
    assert "The first with NaN or Inf on the device" in command("show", CORPUS / "nan", "log")[1]


def test_a_warm_up_that_leaves_no_run_costs_only_the_times():
    page = page_of(inspector.report(CORPUS / "fault_channel", warmup=2))
    assert "1 culprit" in page
    assert re.search("<li>Time: .*less warm-up", page)


def test_a_warning_that_was_given_before_the_report_is_on_the_page():
    dump = load("cnn", record=CORPUS / "gpt" / "model.etrecord")
    with pytest.warns(inspector.InspectorWarning, match="not the record"):
        dump.runs()
    assert re.search("Warning: .*not the record", page_of(inspector.report(dump)))


def test_a_language_model_has_its_tokens_and_its_arena_drawn(visit):
    page = visit(inspector.report(LANGUAGE / "one_method"))
    for section in ("tokens", "memory"):
        page.wait_for_selector(f"#{section} .main-svg")


def test_each_method_is_shown_and_a_culprit_opens_in_its_own(visit, copy_of):
    folder, sound = copy_of("two_methods"), load("two_methods")
    methods = sound.runs().drop_duplicates("method")
    node = next(node for node in sound.errors(methods["run"].iloc[0])["node"] if "addmm" in node)
    second = int(methods["run"].iloc[1])
    assert node in sound.errors(second)["node"].tolist()
    plant(folder, node, lambda tensor: tensor * 1.01, run=second)
    page = visit(inspector.report(folder, run=0))
    assert page.locator(".rows").count() == page.locator("[data-part=timeline]").count() == 2
    page.locator("#verdict button", has_text=re.compile(f"^{node}$")).click()
    expect(page.locator(f"#closeup-{second}")).to_be_focused()
    expect(page.locator(f"#closeup-{second} button.chip:disabled")).to_have_text(f"{node}: faulty")


def test_a_finding_of_another_run_has_its_own_close_up(copy_of):
    plant(folder := copy_of("cnn"), "aten_convolution_default", lambda tensor: tensor * 2, run=0)
    dump = plant(folder, "aten_addmm_default", lambda tensor: tensor * 1.01, run=2)
    assert [shown["run"] for shown in parts(inspector.report(dump), "operators")] == [0, 2]


def test_what_a_diff_could_not_check_is_listed():
    page = page_of(inspector.report(CORPUS / "cnn", baseline=CORPUS / "cnn" / "model.etdp"))
    assert "Nothing: every" not in page
    assert "s values: both logged tensors, but a debug buffer is missing" in page


def left_out(report):
    section = re.search('<section id="unchecked">.*?</section>', page_of(report), re.DOTALL)[0]
    return html.unescape(" ".join(re.findall("<li>(.*?)</li>", section)))


def test_a_part_is_on_the_page_or_is_listed():
    report = inspector.report(CORPUS / "gpt")
    assert parts(report, "tokens")
    assert left_out(report).startswith("Memory: this needs the program")
    with pytest.warns(inspector.InspectorWarning, match="no float original"):
        report = inspector.report(FLOWS / "llama_4bit_xnnpack")
    assert "9 of 9 weight quantizers: no float weight" in left_out(report)


def test_what_has_no_room_is_listed(copy_of, monkeypatch):
    monkeypatch.setattr(closeup, "MOST_RUNS", 1)
    monkeypatch.setattr(reporting, "_MOST_FINDINGS", 1)
    monkeypatch.setattr(reporting, "_MOST_TIMELINES", 0)
    plant(folder := copy_of("cnn"), "aten_convolution_default", lambda tensor: tensor * 2, run=0)
    listed = left_out(inspector.report(plant(folder, "aten_addmm_default", lambda tensor: tensor * 1.01, run=2)))
    assert "The errors by operator of runs 1, 2" in listed
    assert re.search(r"The close-ups of \d findings?, in run 2", listed)
    assert re.search(r"The causes of \d findings", listed)
    assert "The timelines of forward" in listed


def test_the_largest_culprit_comes_first_and_is_open(copy_of):
    dump = plant(copy_of("fault_channel"), "aten__softmax_default", lambda tensor: tensor * 2)
    assert dump.diagnose().findings["module"][0] == "blocks.0.conv2"  # which ran first
    assert "1. softmax in" in repr(dump.diagnose())
    (shown,) = parts(inspector.report(dump), "operators")
    nodes = next(one["texts"] for one in shown["table"] if one["title"] == "node")
    assert (nodes[shown["first"]], shown["marks"][0]) == ("aten__softmax_default", {"row": shown["first"], "entry": 0})


@pytest.mark.filterwarnings("ignore:.* did not finish")
@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("input_layout", "input finding"),
        ("pass_in_two_steps", "export finding"),
        ("token_out_of_range", "failure finding"),
    ],
)
def test_a_finding_of_any_stage_marks_its_row(name, label):
    (shown,) = parts(inspector.report(FIELD / name), "operators")
    assert shown["table"][1]["texts"][shown["first"]] == label


def test_a_close_up_comes_into_view_and_an_old_search_is_cleared(visit):
    page = visit(inspector.report(CORPUS / "fault_masked"))
    page.get_by_label("Search:").first.fill("head")
    expect(page.locator("#rows tbody tr")).to_have_count(3)
    page.locator("#verdict button").last.click()
    expect(page.locator("#closeup h3")).to_be_in_viewport()
    expect(page.get_by_label("Search:").first).to_have_value("")
    assert page.locator("#rows nav").evaluate("pager => getComputedStyle(pager).position") == "static"

    page.locator("#sections button", has_text="Errors").click()
    page.locator("#along .barlayer .trace").nth(1).locator(".point").nth(4).click(
        position={"x": 3, "y": 20}, force=True
    )
    expect(page.locator("#closeup h3")).to_contain_text("blocks.0.qkv")
    expect(page.locator("#closeup .pictures")).to_be_in_viewport()


def test_rows_and_bars_are_chosen_by_keyboard(visit):
    page = visit(inspector.report(inspector.demo()))
    heading = page.locator("#closeup h3")
    page.locator("#verdict button").focus()
    page.keyboard.press("Tab")
    expect(page.locator("#along")).to_be_focused()
    page.keyboard.press("ArrowRight")
    expect(heading).to_contain_text("blocks.0.bn2")
    page.locator("#rows tr.chosen").focus()
    for _ in range(4):  # over the end of the table's page
        page.keyboard.press("ArrowDown")
    expect(heading).to_contain_text("blocks.1.bn1")
    expect(page.locator("#rows tr.chosen")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#closeup")).to_be_focused()


OVERHANG = """() => [...document.querySelectorAll("main table, main .main-svg")]
  .map((element) => element.getBoundingClientRect().right).reduce((a, b) => Math.max(a, b)) - innerWidth"""


INK = """() => getComputedStyle(document.querySelector("#along .scatterlayer .js-line")).stroke"""


def test_print_has_everything_legibly_and_in_the_light_theme(visit, copy_of):
    folder = copy_of("fault_masked_xnnpack")
    errors = load("fault_masked_xnnpack").errors()
    for node in errors["node"][errors["op"].str.contains("layer_norm|mul|expand")].unique()[:8]:
        plant(folder, node, lambda tensor: tensor * 1.01)
    page = visit(inspector.report(folder), "dark")
    last = page.locator("#verdict .finding").nth(9)
    assert (last.is_visible(), page.evaluate(INK)) == (False, "rgb(227, 231, 236)")

    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 703, "height": 1000})  # A4 within its margins
    assert (last.is_visible(), page.evaluate(INK)) == (True, "rgb(28, 33, 40)")
    assert page.evaluate(OVERHANG) <= 0
    rows = page.locator("#rows .on-paper tbody")
    assert rows.count() == len(errors)
    assert rows.locator("td").first.evaluate("cell => parseFloat(getComputedStyle(cell).fontSize)") > 10
    height = page.evaluate("document.body.scrollHeight")

    page.emulate_media(media="null")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) >= height / 1032  # none is cut off the end
    assert not last.is_visible()
    assert (rows.count(), page.evaluate(INK)) == (0, "rgb(227, 231, 236)")


def test_a_finding_is_marked_everywhere_and_the_chart_answers_to_mouse_keys_and_finger(visit):
    page = visit(inspector.report(FIELD / "overwritten_before_read"))
    expect(page.locator("#along .legend")).to_contain_text("a finding, not the kernel's")
    assert page.locator("#rows tr.faulty td:nth-child(2)").all_inner_texts() == ["memory finding"] * 2
    expect(page.locator("#closeup button.chip:disabled")).to_have_text("submodule_0.aten_sin_default: memory finding")
    expect(page.locator("#closeup .finding")).to_contain_text("overwritten: the program puts")

    heading, plot = page.locator("#closeup h3"), page.locator("#along .nsewdrag")
    span, opened = """document.getElementById("along").layout.xaxis.range""", heading.inner_text()
    whole, box = page.evaluate(span), plot.bounding_box()
    x, y = box["x"] + box["width"] * 0.02, box["y"] + box["height"] / 2  # over the first bar

    page.mouse.move(x + 300, y)
    page.mouse.down()
    page.mouse.move(x + 600, y, steps=3)
    page.mouse.up()
    page.wait_for_timeout(400)  # or the next press would be the second of a double click
    assert page.evaluate(span)[0] > 0
    page.locator("#along").press("Home")
    page.wait_for_function(f"() => {span}[0] < 0 && {span}[1] < {whole[1] / 2}")  # the chart follows the choice
    page.locator("#verdict button.link").first.click()
    expect(heading).to_have_text(opened)
    page.evaluate("scrollTo(0, 0)")
    page.mouse.dblclick(x, y)
    page.evaluate("new Promise((done) => setTimeout(done, 400))")  # it comes after the timer of a single click
    assert (page.evaluate(span), heading.inner_text()) == (whole, opened)

    page.mouse.click(x, y)
    expect(heading).to_have_text("sum in (model), instruction 0")
    expect(page.locator("#closeup")).to_be_focused()
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    expect(heading).to_have_text("exp in (model), instruction 9")

    page.evaluate("scrollTo(0, 0)")
    touch = page.context.new_cdp_session(page)
    touch.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    for kind, rise in [("touchStart", 0), ("touchMove", 40), ("touchMove", 80), ("touchMove", 120)]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x + 300, "y": y - rise}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.evaluate("scrollY") > 50


@pytest.mark.parametrize("name", ["four_outputs_xnnpack", "loop"])
def test_the_command_of_a_close_up_shows_that_very_tensor(name, command):
    (shown,) = parts(inspector.report(CORPUS / name), "operators")
    columns = {one["title"]: one["texts"] for one in shown["table"]}
    assert len(set(shown["arguments"])) == len(shown["arguments"])
    row = max(row for row, arguments in enumerate(shown["arguments"]) if re.search("--output|--iteration", arguments))
    out = command("show", CORPUS / name, *shown["arguments"][row].split())[1]
    assert out.startswith(f"{columns['node'][row]}: ")
    assert f" {columns['shape'][row]}" in out.splitlines()[1]


def test_a_capture_without_taps_says_that_its_layers_were_not_seen(tmp_path):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU()).eval()
    dump = inspector.capture(model, torch.ones(4), tmp_path, on=inspector.targets.eager())
    assert "Each layer by itself: only the model's outputs were captured" in left_out(inspector.report(dump))


def test_a_search_s_report_has_the_step_and_no_empty_pictures_of_time():
    def rewritten(program):
        for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.sigmoid.default
        return program.module()

    steps = [ToolchainStep("export", lambda program: program.module()), ToolchainStep("rewriting", rewritten)]
    model, target = torch.nn.Sequential(torch.nn.Tanh()).eval(), BuiltInTarget(rewritten, Toolchain(steps))
    report = inspector.report(inspector.locate(model, torch.linspace(-1, 1, 8), on=target).dump)
    assert '<dd data-label="step">rewriting</dd>' in page_of(report)
    assert parts(report, "timeline") == parts(report, "bars") == []
    assert "Time by operator: only whole runs were timed" in left_out(report)


def test_on_a_phone_the_bars_keep_most_of_the_width(visit):
    page = visit(inspector.report(CORPUS / "gpt_xnnpack"))
    page.set_viewport_size({"width": 375, "height": 700})
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert page.locator("#time [data-part=bars] .nsewdrag").bounding_box()["width"] > 280
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
