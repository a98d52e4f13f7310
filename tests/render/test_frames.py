"""Tables stay DataFrames, and show what matters."""

import html
import pickle
import re
import shutil
import traceback
from functools import partial

import pandas as pd
import pytest
import torch
from cases import CORPUS, FIELD, LANGUAGE, load

import inspector
from inspector.aten.origins import line_name
from inspector.render.text import short_path


def shown(frame):
    rows = [re.findall("<td.*?>(?:<b>)?(.*?)(?:</b>)?</td>", row) for row in frame._repr_html_().split("<tr")[1:]]
    return pd.DataFrame(rows[1:], columns=rows[0]).map(html.unescape)


@pytest.fixture(scope="module")
def errors():
    return load("fault_masked").errors()


def test_a_long_error_table_shows_its_faults_and_their_errors(errors):
    for table in (errors, errors.sort_values("node"), errors[errors["instruction"] > 0]):
        rows = shown(table)
        assert {"module", "op", "introduced", "allowed", "rel_l2", "cosine", "faulty"} <= set(rows)
        assert set(rows["module"][rows["faulty"] == "True"]) == {"blocks.0.qkv", "blocks.1.down"}
        assert "blocks.1.down" in repr(table)
        assert max(map(len, repr(table).splitlines())) <= 100


def test_a_finding_of_another_stage_is_marked_in_the_table_the_bars_and_the_terminal(command):
    folder = FIELD / "overwritten_before_read"
    errors = inspector.load(folder).errors()
    assert not errors["faulty"].any()
    assert errors.dropna(subset="finding").set_index("instruction")["finding"].to_dict() == {3: "memory", 14: "memory"}
    assert shown(errors).query("finding == 'memory'")["op"].tolist() == ["sin", "add"]

    ax = inspector.plot.bars(errors, "rel_l2").axes[0]
    assert "has a finding" in ax.get_legend_handles_labels()[1]
    bold = [label.get_text() for label in ax.get_yticklabels() if label.get_fontweight() == "bold"]
    assert bold == ["(model)  sin  #3", "(model)  add  #14"]
    assert re.findall(r"! (\w+)", command("errors", folder)[1]) == ["add", "sin"]


def test_a_failed_operator_is_listed_though_it_left_nothing_to_compare(command):
    assert re.search(r"! embedding +table", command("errors", FIELD / "token_out_of_range")[1])


def test_errors_says_that_there_are_other_runs(command):
    assert "This is one of 3 runs" in command("errors", CORPUS / "cnn")[1]


def test_tables_with_and_without_findings_are_stored_with_one_type(tmp_path, command):
    for folder in (CORPUS / "cnn", FIELD / "input_layout"):
        command("export", folder, "--table", "errors", "-o", tmp_path / f"{folder.name}.parquet")
    assert pd.read_parquet(tmp_path, columns=["finding"])["finding"].dropna().tolist() == ["input"]


def test_what_is_shortened_or_left_out_is_said():
    errors = inspector.demo().errors()
    assert "layer_norm[2]" in shown(errors)["op"].tolist()
    assert len(shown(errors)) == len(errors) - 8
    caption = " ".join(repr(errors).split())
    assert "8 for empty tensors are not shown" in caption
    assert "convolution is 'aten.convolution.default', and (model) is ''" in caption


def test_chosen_and_added_columns_are_shown(errors):
    assert "aten.embedding.default" in errors[["op", "mse"]]._repr_html_()
    assert "ratio" in shown(errors.assign(ratio=errors["introduced"] / errors["allowed"]))
    for derived in (errors.isna(), errors.count().to_frame().T, errors.head(0), errors.T, errors.set_index("node")):
        assert derived._repr_html_() == pd.DataFrame(derived)._repr_html_()
    with pd.option_context("display.max_columns", None):
        assert "debug_handle</th>" in errors._repr_html_()


def test_the_column_that_a_table_is_sorted_by_is_shown(errors):
    by_mse = errors.sort_values(["faulty", "mse"]).tail(3), errors.nlargest(3, "mse"), errors.nsmallest(3, ["mse"])
    for table in (errors.sort_values("mse"), *by_mse):
        assert "mse" in shown(table)
        assert repr(table).partition("\n")[0].endswith(" mse")
    assert "mse" not in shown(errors)


def test_the_columns_of_a_query_are_shown(errors):
    least = errors["max_rel"].median()
    table = errors.query("max_rel > @least")
    assert (len(table), "max_rel" in shown(table)) == ((errors["max_rel"] > least).sum(), True)


def test_a_profile_shows_the_time_that_ranks_it():
    assert shown(load("cnn").profile(by="module"))["self_p50"].astype(float).is_monotonic_decreasing


def test_the_rows_that_are_asked_for_are_shown(errors):
    for table in (errors.head(100), errors.tail(100), errors.nlargest(100, "mse"), errors.head(100).sort_values("op")):
        assert len(shown(table)) == 100
    assert len(shown(errors[:100])) == len(shown(errors.iloc[5:105])) == 100
    assert len(repr(errors[["op", "mse"]].head(100)).splitlines()) == 101
    assert len(shown(errors)) < 20


def test_a_long_module_keeps_its_layers_number(errors):
    deep = errors.head(1).replace({"module": {"embed": "model.encoder.layers.17.self_attn.output.dense"}})
    assert " …17…ttn.output.dense " in repr(deep)
    assert "rel_l2" in repr(deep).partition("\n")[0]


@pytest.mark.parametrize(
    ("path", "width", "short"),
    [
        ("model.layers.17.mlp", 19, "model.layers.17.mlp"),
        ("model.layers.17.mlp", 12, "…yers.17.mlp"),
        ("model.layers.117.mlp.up", 10, "…117…lp.up"),
        ("layer3.12.downsample.conv", 12, "…3…12…e.conv"),
        ("modeling_qwen2.py:1234", 8, "…py:1234"),
    ],
)
def test_a_path_is_cut_between_its_numbers(path, width, short):
    assert short_path(path, width) == short


def test_a_table_is_stored_and_compared_as_a_plain_frame(errors):
    stored = pickle.dumps(errors[["module", "rel_l2"]])
    assert b"render.frames" not in stored
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(errors)), errors)


def test_every_wide_table_shows_few_columns():
    dump, changes = inspector.load(LANGUAGE / "one_method"), inspector.diff(load("cnn"), load("fault_channel"))
    diagnosis, comparison = inspector.demo().diagnose(), inspector.compare({"a": 1.0}, {"a": 2.0})
    with inspector.Validations() as calls:
        inspector.validate(torch.sin)(torch.cos)(torch.ones(2))
    tables = [dump.profile(), dump.profile(by="shape"), dump.events(), dump.quantization(), dump.tokens()]
    tables += [dump.memory(), dump.output_errors(), diagnosis.findings, diagnosis.culprits, comparison.to_frame()]
    for table in (*tables, changes.operators, changes.errors, changes.outputs, calls.to_frame(), calls.report()):
        assert 4 < len(shown(table).columns) < 14
        assert "Select other columns" in repr(table).replace("\n", " ")


def test_a_linear_layers_tensor_is_found_by_its_module():
    dump = load("gpt")
    for module in ("blocks.0.qkv", "blocks.1.down", "head"):
        torch.testing.assert_close(dump.tensor(module), dump.reference(module))


def test_a_message_names_an_argument_in_python_and_a_flag_in_the_command(command, tmp_path):
    dump = shutil.copy(CORPUS / "cnn" / "model.etdp", tmp_path)
    with pytest.raises(inspector.InspectorError, match=r"with record=$") as caught:
        inspector.load(dump).errors()
    assert [frame.filename for frame in traceback.extract_tb(caught.tb)] == [__file__]
    assert command("errors", dump)[2].endswith("with --record\n")


def test_a_dump_that_was_loaded_alone_points_to_the_files_beside_it(command, copy_of):
    folder = copy_of("cnn")
    dump, remedy = folder / "model.etdp", re.escape(f" beside it, so load its folder: load({str(folder)!r})")
    with pytest.raises(inspector.InspectorError, match=f"without the model.etrecord{remedy}"):
        inspector.load(dump).errors()
    with pytest.raises(inspector.InspectorError, match=f"without the debug.bin{remedy}"):
        inspector.load(dump).outputs()
    assert command("diagnose", dump)[2].endswith(f"give its folder: {folder}\n")
    shutil.copy(dump, folder / "other.etdp")  # the folder no longer loads
    assert command("diagnose", dump)[2].endswith("is of the same capture, give that with --record\n")


def test_a_name_in_place_of_a_number_gets_the_cause_and_the_remedy():
    dump, name = inspector.demo(), "blocks.0.conv2"
    for_a_run = [dump.errors, dump.output_errors, dump.outputs, partial(inspector.plot.timeline, dump)]
    for_a_run += [partial(call, name) for call in (dump.show, dump.tensor, dump.reference)]
    for_a_run += [partial(dump.values, 5), partial(dump.repro, name, "repro"), lambda run: dump.profile(runs=[run])]
    mistakes = [
        (partial(call, name), rf"its number, and this is the string '{name}'.*show\(name") for call in for_a_run
    ]
    mistakes += [
        (partial(dump.values, name), r"use tensor\(name\)"),
        (partial(dump.repro, name, 0), "give a path, and a run as run="),
        (partial(dump.profile, "module"), "the string 'module' with no name; give it as one of by=, unit="),
        (partial(inspector.locate, "model.onnx", {}, print), "with no name; give it as one of on=, "),
        (partial(inspector.repair, "model.onnx", {}, print), "with no name; give it as one of on=, "),
        (partial(dump.profile, runs=0), "give a list of numbers"),
        (partial(dump.profile, depth="2"), "depth= was given the string '2'; give a whole number"),
        (partial(dump.show, name, output=None), "output= was given None"),
        (partial(inspector.report, dump, run="forward"), "run= was given the string 'forward'"),
    ]
    for call, message in mistakes:
        with pytest.raises(inspector.InspectorError, match=message):
            call()


def test_a_cell_of_another_kernel_is_not_called_a_file():
    assert line_name("/tmp/ipykernel_41/1259685158.py", 9) == "notebook cell 1259685158, line 9"
    assert line_name("/home/me/1259685158.py", 9) == "/home/me/1259685158.py:9"


def test_a_warning_shows_the_users_line():
    with pytest.warns(inspector.InspectorWarning) as caught:
        load("cnn").errors(reference="replay", float_model={})
    assert caught[0].filename == __file__


def test_an_error_map_shows_as_it_prints():
    text = inspector.compare(torch.ones(3), torch.zeros(3)).error_map()
    assert repr(text) == text
