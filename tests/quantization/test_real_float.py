"""The real float model is the reference. In wrong_fold the quantizer broke the graph, so a rebuilt one is far off."""

import copy
import io
import shutil
from dataclasses import replace

import pytest
import torch
from cases import QUANTIZED, load, members, rewrite_record
from torch import nn
from torch.ao.quantization.fx import _decomposed  # noqa: F401  (registers the quantized operators)

import inspector
from inspector import InspectorError, InspectorWarning, targets
from inspector.dump import session_of
from inspector.runtimes.captures.recording import CaptureRecording
from inspector.session import Session

BROKEN = QUANTIZED / "wrong_fold"
DISAGREES = "is off the real one by 0.5"
WITHHELD = "the rebuilt float model is not the real one"


class SharedConvolution(nn.Module):
    """The model of wrong_fold."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1)
        self.load_state_dict(torch.load(io.BytesIO(members(BROKEN)["float/forward_state_dict"])))

    def forward(self, x):
        raw = self.conv(x)
        return self.head(self.norm(raw) + raw)


def relative(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def true_losses(folder):
    dump = inspector.load(folder)
    return [relative(dump.outputs(run)[0], eager) for run, eager in enumerate(torch.load(folder / "float_outputs.pt"))]


def words(text):
    return " ".join(str(text).split())


@pytest.fixture
def unlabelled(tmp_path):
    """wrong_fold with no float graph in its record."""
    folder = shutil.copytree(BROKEN, tmp_path / "unlabelled")
    rewrite_record(folder, {name: None for name in members(folder) if name.startswith("float/")})
    return folder


@pytest.fixture(params=["module", "program", "file"])
def real(request, tmp_path):
    """The module is left in training mode, as one that only gave its weights could be."""
    if request.param == "module":
        return SharedConvolution()
    program = torch.export.export(SharedConvolution().eval(), torch.load(BROKEN / "inputs.pt")[0])
    torch.export.save(program, tmp_path / "float.pt2")
    return program if request.param == "program" else tmp_path / "float.pt2"


def test_the_given_models_outputs_are_the_reference(unlabelled, real):
    dump = inspector.load(unlabelled)
    for run, loss in enumerate(true_losses(BROKEN)):
        (row,) = dump.output_errors(run, float_model=real).itertuples()
        assert (row.float_model, row.rel_l2) == ("given", pytest.approx(loss, rel=1e-4))
        assert loss > 0.4


def test_the_given_module_is_left_as_it_was(unlabelled):
    model = SharedConvolution()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    inspector.load(unlabelled).output_errors(float_model=model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_float_graph_in_the_record_is_found_unasked_and_shows_the_layer():
    dump = inspector.load(BROKEN)
    assert dump.output_errors(reference="float")["rel_l2"].item() == pytest.approx(true_losses(BROKEN)[0], rel=1e-4)
    with pytest.warns(InspectorWarning, match=DISAGREES):
        errors = dump.errors(reference="float")
    assert set(errors["float_model"]) == {"stored as float"}
    assert errors[errors["rel_l2"] > 0.1].iloc[0][["op", "module"]].tolist() == ["aten.convolution.default", "conv"]


def test_without_a_real_model_the_answers_say_that_it_is_rebuilt(unlabelled, command):
    dump = inspector.load(unlabelled)
    for source in (None, SharedConvolution().state_dict()):
        for question in (dump.output_errors, dump.errors):
            assert set(question(reference="float", float_model=source)["float_model"]) == {"rebuilt"}
    assert "against the rebuilt float model" in command("errors", unlabelled, "--reference", "float")[1]
    assert "against the rebuilt float model" in command("errors", unlabelled, "--reference", "float", "--outputs")[1]
    assert "How far it is from the real one is not known" in words(command("quantization", unlabelled)[1])
    assert "how far it is from the real float model is not known" in words(dump.diagnose())


def test_only_the_outputs_have_figures_where_the_stand_in_disagrees(unlabelled):
    with pytest.warns(InspectorWarning, match=DISAGREES):
        errors = inspector.load(unlabelled).errors(float_model=SharedConvolution())
    assert set(errors["status"][:-1]) == {WITHHELD}
    assert errors["rel_l2"].dropna().tolist() == pytest.approx(true_losses(BROKEN)[:1], rel=1e-4)


def test_no_impact_prediction_or_advice_rests_on_a_stand_in_that_disagrees(unlabelled):
    dump, given, losses = inspector.load(unlabelled), {"float_model": SharedConvolution()}, true_losses(BROKEN)

    def asked(question, **options):
        with pytest.warns(InspectorWarning, match=DISAGREES):
            return question(**options, **given)

    for by in ("quantizer", "layer"):
        table = asked(dump.quantization, by=by)
        assert table["impact"].isna().all()
        assert table["output_error"][0] == pytest.approx(sum(losses) / len(losses), rel=1e-2)
        assert table["device_error"][0] == pytest.approx(max(losses), rel=1e-4)
    assert asked(dump.quantization, keep_float="head")["output_error"].isna().all()
    assert asked(dump.output_errors, keep_float="head")["status"].tolist() == [WITHHELD]
    assert asked(dump.suggest_float).empty
    (advice,) = asked(dump.suggest_quantization).itertuples()
    assert (advice.change, advice.code, advice.error_now > 0.4) == ("unknown", "", True)


def test_a_stand_in_that_agrees_gives_the_same_impacts():
    checked, unchecked = (inspector.load(QUANTIZED / name).quantization() for name in ("troubled", "troubled_xnnpack"))
    assert (checked["float_model"][0], unchecked["float_model"][0]) == ("stored as float", "rebuilt")
    assert checked["rebuilt_error"].isna().all()
    assert checked["impact"].tolist() == pytest.approx(unchecked["impact"].tolist(), rel=1e-2)
    assert checked["device_error"][0] == pytest.approx(max(true_losses(QUANTIZED / "troubled")), rel=1e-4)


def test_the_headlines_give_the_devices_loss(command):
    loss = f"off the real float model by up to {max(true_losses(BROKEN)):.3g}."
    assert loss in words(str(inspector.load(BROKEN).diagnose()).partition("\n\n")[0])
    status, text, warning = command("quantization", BROKEN)
    assert (status, DISAGREES in warning) == (0, True)
    assert text.startswith(f"On the device, forward is {loss}")
    assert "float model" not in str(load("cnn").diagnose())


def test_the_report_has_the_loss_and_no_advice(command, tmp_path):
    command("report", BROKEN, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "On the device, forward is off the real float model by up to 0.507" in page
    assert "No advice" in page


def test_diff_holds_both_builds_against_the_real_model(unlabelled):
    text = words(inspector.diff(unlabelled, unlabelled, float_model=SharedConvolution()))
    assert "0.506" in text


@pytest.mark.parametrize(
    ("forward", "reason"),
    [(lambda x, y: x, "raises TypeError"), (lambda x: x, "where the method has"), (lambda x: (x, x), "2 tensors")],
)
def test_a_module_that_is_not_this_method_only_lends_its_weights(unlabelled, forward, reason):
    model = SharedConvolution()
    model.forward = forward
    with pytest.warns(InspectorWarning, match=reason):
        assert inspector.load(unlabelled).output_errors(float_model=model)["float_model"].tolist() == ["rebuilt"]


def test_a_capture_that_kept_the_float_outputs_needs_no_model():
    """Its graph is quantized, and its float outputs are twice the rebuilt model's."""
    x, arguments = torch.randn(4, 8), (0.05, 0, -128, 127, torch.int8)

    class Rounding(nn.Module):
        def forward(self, x):
            quantized = torch.ops.quantized_decomposed
            return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *arguments), *arguments)

    diagnosis = inspector.locate(Rounding(), x, on=lambda program: program.module())
    assert "how far it is from the real float model is not known" in words(diagnosis)
    capture = session_of(diagnosis.dump).recording._capture
    tensors = replace(capture.tensors(), float_outputs=[[2 * x]])
    session = Session(CaptureRecording(replace(capture, tensors=lambda: tensors)))
    loss = relative(Rounding()(x), 2 * x)
    assert session.findings().float_loss.error == pytest.approx(loss)
    assert session.output_errors(0, None, "float", None, None)["rel_l2"].item() == pytest.approx(loss)
    with pytest.raises(InspectorError, match="for other inputs, give the real model"):
        session.suggest_float(None, None, None, (x,))


class Tally(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.register_buffer("total", torch.zeros(4))

    def forward(self, pair, *, options):
        return self.total.add_(pair[0] - pair[1]) * options["scale"] * self.gain


def test_a_module_gets_its_nested_arguments_and_keeps_its_state_from_run_to_run(tmp_path):
    runs = [(((torch.randn(4), torch.randn(4)),), {"options": {"scale": torch.randn(4)}}) for _ in range(3)]
    dump = inspector.capture(Tally(1.0), runs, tmp_path, on=targets.eager())
    program = torch.export.export(Tally(2.0), *runs[0])
    for model in (Tally(2.0), program):
        assert [dump.output_errors(run, float_model=model)["rel_l2"].item() for run in (2, 0, 1)] == [0.5] * 3


def test_tokens_are_the_real_models_and_no_layer_is_blamed_by_a_stand_in(tmp_path):
    torch.manual_seed(0)
    model, ids = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 32)).eval(), torch.tensor([[1, 5, 7]])
    dump = inspector.capture(model, ids, tmp_path, on=targets.eager(), taps=True)
    other = nn.Sequential(*copy.deepcopy(model), nn.Linear(32, 32)).eval()
    with pytest.warns(InspectorWarning, match="so its float model is its graph|no figure that rests on it"):
        tokens = dump.tokens(float_model=other)
    assert tokens["rel_l2"].item() == pytest.approx(relative(model(ids)[0, -1], other(ids)[0, -1]), rel=1e-4)
    assert tokens["worst_layer"].isna().all()
