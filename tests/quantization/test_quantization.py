"""The captures in quantized/ come from capturing/quantized.py, with the float model's eager outputs beside them."""

import io
import shutil

import pytest
import torch
from cases import CORPUS, load, members, rewrite_record
from torch.utils._python_dispatch import TorchDispatchMode

import inspector
from inspector import InspectorWarning

FOLDER = CORPUS.parent / "quantized"
NAMES = ["troubled", "troubled_xnnpack", "int4_by_channel", "int4_by_group"]


def quantized(name):
    return inspector.load(FOLDER / name)


def stored(folder, member):
    return torch.load(io.BytesIO(members(folder)[member]))


def relative(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", NAMES)
def test_the_device_is_right_and_the_float_reference_is_the_eager_model(name):
    dump = quantized(name)
    assert dump.diagnose().verdict == "healthy"
    for run, eager in enumerate(torch.load(FOLDER / name / "float_outputs.pt")):
        error = relative(dump.outputs(run)[0], eager)
        assert dump.output_errors(run, reference="float")["rel_l2"].tolist() == pytest.approx([error], rel=1e-4)
        assert dump.errors(run, reference="float")["rel_l2"].iloc[-1] == pytest.approx(error, rel=1e-4)


def test_four_bit_groups_are_replayed_as_xnnpack_stores_them():
    assert quantized("int4_by_group").errors()["introduced"].max() < 1e-6


def test_against_float_a_quantized_tensor_is_dequantized_first():
    dump = quantized("troubled")
    errors = dump.errors(reference="float").set_index("node")
    integers, floats = (f"quantized_decomposed_{op}_per_tensor_default" for op in ("quantize", "dequantize"))
    (x,) = torch.load(FOLDER / "troubled" / "inputs.pt")[0]
    assert errors.loc[integers, "dtype"] == "int8"
    assert errors.loc[integers, "rel_l2"] == pytest.approx(relative(dump.tensor(f"{floats}_4"), x), rel=1e-4)


def test_a_stored_float_graph_agrees_with_bypassing_even_past_a_folded_batch_norm():
    dump = quantized("troubled")
    bypassing, graph = dump.errors(reference="float"), dump.errors(reference="float", float_model="float")
    paired = graph["status"] == "compared"
    assert set(graph["status"]) == {"compared", "no counterpart in the float graph"}
    assert paired[graph["op"] == "aten.convolution.default"].all()
    assert graph["rel_l2"][paired].tolist() == pytest.approx(bypassing["rel_l2"][paired].tolist(), rel=1e-3)


@pytest.fixture
def bare(tmp_path):
    """A record with no float weights."""
    folder = shutil.copytree(FOLDER / "troubled_xnnpack", tmp_path / "bare")
    rewrite_record(folder, {name: None for name in members(folder) if name.startswith("exported_program")})
    return folder


def test_without_float_weights_only_activations_are_covered(bare):
    with pytest.warns(InspectorWarning, match="only activations are covered"):
        table = inspector.load(bare).quantization()
    weights = table[table["kind"] == "weight"]
    assert set(weights["status"]) == {"no float weight"}
    assert weights[["impact", "sqnr_db"]].isna().all(axis=None)
    assert table[table["kind"] != "weight"]["impact"].gt(0).all()


def test_a_state_dict_supplies_them_and_its_batch_norm_is_folded(bare):
    state = stored(FOLDER / "troubled", "float/forward_state_dict")
    torch.save(state, bare / "float.pt")
    expected = quantized("troubled_xnnpack").quantization()["impact"].tolist()
    for source in (state, bare / "float.pt"):
        assert inspector.load(bare).quantization(float_model=source)["impact"].tolist() == pytest.approx(
            expected, rel=1e-2
        )


def test_another_models_weights_are_not_taken_for_the_originals(bare):
    state = {key: value.flip(0) for key, value in stored(FOLDER / "troubled", "float/forward_state_dict").items()}
    with pytest.warns(InspectorWarning, match="no float original of 4 of the 4"):
        inspector.load(bare).quantization(float_model=state)


def test_a_weights_figures_are_those_of_quantizing_it_by_hand():
    folder = FOLDER / "int4_by_channel"
    state = stored(folder, "exported_program_state_dict")
    ((x,),) = torch.load(folder / "inputs.pt")
    weight, scale = state["0.weight"], state["_scale_0"][:, None]
    rounded = state["_frozen_param0"] * scale

    def model(first):
        hidden = torch.nn.functional.gelu(x @ first.T + state["0.bias"])
        return hidden @ state["2.weight"].T + state["2.bias"]

    row = quantized("int4_by_channel").quantization().set_index(["layer", "kind"]).loc["0", "weight"]
    assert row[["bits", "granularity", "zero_point"]].tolist() == [4, "channel", 0]
    assert row[["impact", "sqnr_db", "rmse_over_scale", "clipped"]].tolist() == pytest.approx(
        [
            relative(model(rounded), model(weight)),
            -20 * torch.tensor(relative(rounded, weight)).log10().item(),
            ((rounded - weight) / scale).square().mean().sqrt().item(),
            ((weight / scale).round() > 7).float().mean().item(),
        ],
        rel=1e-3,
    )


def test_every_kind_of_quantizer_is_listed_under_its_layer():
    table = quantized("int4_by_group").quantization()
    assert table[["layer", "module", "kind", "granularity", "bits"]].values.tolist() == [
        ["0", "0", "weight", "group", 4],
        ["2", "2", "weight", "channel", 4],
        ["0", "0", "dynamic", "row", 8],
        ["2", "1", "dynamic", "row", 8],
    ]


def test_a_range_too_narrow():
    worst = load("int8_clipped").quantization().iloc[0]
    assert worst[["module", "kind", "trouble"]].tolist() == ["blocks.0.conv2", "activation", "range too narrow"]
    assert load("cnn_int8").quantization()["trouble"].isna().all()


def test_a_channel_that_needs_its_own_scale():
    worst = quantized("troubled").quantization().head(2)
    assert worst[["layer", "trouble"]].values.tolist() == [["wide", "channel needs its own scale"]] * 2
    assert worst["evidence"].str.startswith("channel 0 is").all()


def test_a_range_stretched_by_outliers():
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    x[range(4), [3, 17, 30, 41]] = 80
    table = quantized("int4_by_channel").quantization(inputs=(x,)).set_index(["layer", "kind"])
    assert table.loc[("0", "dynamic"), "trouble"] == "outliers"


def test_twins_do_not_mask_each_other_or_count_twice():
    dump = load("cnn_int8")
    table = dump.quantization().set_index("node")
    twin = table[table["twin_of"].notna()].iloc[0]
    assert twin["impact"] == table.loc[twin["twin_of"], "impact"] > 0
    by_layer = dump.quantization(by="layer")
    assert by_layer["impact"].pow(2).sum() == pytest.approx(table[table["twin_of"].isna()]["impact"].pow(2).sum())
    assert dump.quantization(by="module")["quantizers"].sum() == len(table)


def test_impact_is_the_mean_over_inputs():
    dump, inputs = quantized("troubled"), torch.load(FOLDER / "troubled" / "inputs.pt")
    first, second = (dump.quantization(inputs=each).set_index("node")["impact"] for each in inputs)
    both = dump.quantization().set_index("node")["impact"]
    assert ((first + second) / 2 - both).abs().max() < 1e-12 < (first - second).abs().max()


def test_it_needs_no_tensors_from_the_device():
    folder = FOLDER / "troubled"
    dump = inspector.load(folder / "model.etdp", record=folder / "model.etrecord", inputs=folder / "inputs.pt")
    assert dump.quantization()["impact"].tolist() == quantized("troubled").quantization()["impact"].tolist()


def test_replays_resume_from_the_quantizer():
    class Products(TorchDispatchMode):
        first_layer = 0

        def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            self.first_layer += "mm" in str(function) and result.shape == (4, 32)
            return result

    with Products() as seen:
        quantized("int4_by_channel").quantization()
    assert seen.first_layer == 4 + 2  # the float and the quantized model twice, and its own two quantizers


def test_keeping_nothing_predicts_the_device_and_keeping_all_the_float_model():
    dump = quantized("int4_by_channel")
    device = dump.output_errors(reference="float")["rel_l2"][0]
    assert dump.output_errors(keep_float=[])["rel_l2"][0] == pytest.approx(device, rel=1e-4)
    assert dump.output_errors(keep_float=["0", "2"])["rel_l2"][0] == 0
    table = dump.quantization(keep_float=["0"])
    assert set(table[table["status"] == "kept in float"]["layer"]) == {"0"}
    assert table["output_error"][0] == pytest.approx(dump.output_errors(keep_float="0")["rel_l2"][0])


def test_the_suggestion_is_the_fewest_layers_that_reach_the_target():
    dump = quantized("troubled_xnnpack")
    suggested = dump.suggest_float(target=0.01)
    assert set(suggested["layer"]) == {"wide", "spiky"}  # both need the quantizer between them
    assert suggested["output_error"].iloc[-1] <= 0.01
    assert all(
        dump.quantization(keep_float=[layer])["output_error"][0] > 0.01 for layer in ("stem", "wide", "spiky", "head")
    )
    wide = suggested.set_index("layer").loc["wide"]
    assert wide["added_bytes"] == 3 * 8 * 8 * 3 * 3
    assert wide["time"] == dump.profile().set_index("name").loc["Convolution (NHWC, QS8) IGEMM #2", "self_time"]
    assert dump.suggest_float(target=1).empty
    with pytest.warns(InspectorWarning, match="target is not reached"):
        assert len(dump.suggest_float(target=0.01, layers=1)) <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([CORPUS / "cnn"], "has no quantizers"),
        ([FOLDER / "troubled", "--keep-float", "wode"], "no module or node 'wode'; the nearest are wide"),
        ([FOLDER / "troubled", "--float-model", "flaot"], "or one of the record's graphs: float"),
        ([FOLDER / "troubled", "--target", "-1"], "not a target"),
    ],
)
def test_what_cannot_be_answered_says_so(arguments, message, command):
    status, _, err = command("quantization", *arguments)
    assert status == 2
    assert message in err


@pytest.mark.parametrize("options", ["", "--by layer", "--keep-float wide,spiky", "--target 0.01"])
def test_the_command_fits_the_terminal(options, command):
    status, out, _ = command("quantization", FOLDER / "troubled", *options.split())
    assert (status, "wide" in out) == (0, True)
    assert max(map(len, out.splitlines())) <= 100


def test_plots():
    dump = load("int8_clipped")
    table = dump.quantization()
    (ax,) = inspector.plot.impact(table).axes
    assert ax.get_yticklabels()[0].get_text() == "blocks.0.conv2"
    (ax,) = inspector.plot.histogram(dump, "blocks.0.conv2").axes
    assert f"clipped: {table['clipped'][0]:.1%}" in [text.get_text() for text in ax.get_legend().get_texts()]
