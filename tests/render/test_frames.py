"""Tables stay DataFrames, and show what matters."""

import html
import pickle
import re
import traceback

import pandas as pd
import pytest
import torch
from cases import CORPUS, LANGUAGE, load

import inspector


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


def test_a_message_names_an_argument_in_python_and_a_flag_in_the_command(command):
    dump = CORPUS / "cnn" / "model.etdp"
    with pytest.raises(inspector.InspectorError, match=r"with record=$") as caught:
        inspector.load(dump).errors()
    assert [frame.filename for frame in traceback.extract_tb(caught.tb)] == [__file__]
    assert command("errors", dump)[2].endswith("with --record\n")


def test_a_warning_shows_the_users_line():
    with pytest.warns(inspector.InspectorWarning) as caught:
        load("cnn").errors(reference="replay", float_model={})
    assert caught[0].filename == __file__


def test_an_error_map_shows_as_it_prints():
    text = inspector.compare(torch.ones(3), torch.zeros(3)).error_map()
    assert repr(text) == text
