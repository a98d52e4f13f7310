"""A tap can be wrong while the model's outputs are right. It is no culprit, and hides none."""

import pytest
import torch
from torch import nn

import inspector
from inspector.locating.step import Step

X = inspector.testing.make_tensor((8, 16), low=-2, high=2, seed=0)


@pytest.fixture(autouse=True)
def always_tapped(monkeypatch):
    """These models are so exact that the search would not look into them."""
    monkeypatch.setattr(Step, "leaves_no_doubt", False)


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(*(one for _ in range(4) for one in (nn.Linear(16, 16), nn.Tanh()))).eval()


def showing(change, taps, wrong_weight=None):
    """Its layers are sound, but for `wrong_weight`. What it returns for these taps is changed afterwards."""

    def target(program):
        if wrong_weight:
            program.state_dict[wrong_weight].data.mul_(1.5)
        names, module = program.graph_signature.user_outputs, program.module()

        def function(x):
            return [change(y) if name in taps else y for name, y in zip(names, module(x), strict=True)]

        function.backend = "cpu"
        return function

    return target


LIES = {
    "zeros": torch.zeros_like,
    "noise": torch.randn_like,
    "NaN": lambda y: y * torch.nan,
    "another type": torch.Tensor.double,
    "another shape": lambda y: y[:4],
}
ONE, IN_A_ROW = ["tanh_1"], ["tanh", "linear_1", "tanh_1", "linear_2", "tanh_2"]


@pytest.mark.parametrize("taps", [ONE, IN_A_ROW], ids=["one", "in a row"])
@pytest.mark.parametrize("lie", LIES)
def test_it_is_no_culprit(lie, taps):
    assert inspector.locate(perceptron(), X, on=showing(LIES[lie], taps)).verdict == "healthy"


@pytest.mark.parametrize("layer", ["0", "6"])
@pytest.mark.parametrize("lie", ["zeros", "noise", "NaN"])
def test_a_real_fault_elsewhere_is_named_alone(lie, layer):
    diagnosis = inspector.locate(perceptron(), X, on=showing(LIES[lie], ONE, f"{layer}.weight"))
    assert diagnosis.findings["module"].tolist() == [layer]


def test_a_capture_lists_it_as_judged_with_its_readers(tmp_path):
    diagnosis = inspector.capture(perceptron(), X, tmp_path, on=showing(torch.zeros_like, ONE), taps=True).diagnose()
    assert diagnosis.verdict == "healthy"
    assert diagnosis.unchecked["node"].tolist() == ["tanh_1"]
    assert "does not show what its readers got" in " ".join(repr(diagnosis).split())


def test_a_wrong_output_is_a_fault_though_its_readers_got_the_right_one():
    class TwoOutputs(nn.Sequential):
        def forward(self, x):
            return (hidden := self[1](self[0](x))), self[2](hidden)

    model = TwoOutputs(*perceptron()[:3])
    assert inspector.locate(model, X, on=showing(torch.zeros_like, ["tanh"])).findings["module"].tolist() == ["1"]


def test_a_value_that_one_reader_got_wrong_is_a_fault(tmp_path):
    class Forked(nn.Sequential):
        def forward(self, x):
            hidden = self[1](self[0](x))
            return self[2](hidden), self[4](hidden)

    model = Forked(*perceptron())

    def overwritten_between_its_readers(program):
        def function(x):
            linear = model[0](x)
            return model[2](linear.tanh()), model[4](-linear.tanh()), linear, -linear.tanh()

        function.backend = "cpu"
        return function

    diagnosis = inspector.capture(model, X, tmp_path, on=overwritten_between_its_readers, taps=True).diagnose()
    assert diagnosis.findings["module"].tolist() == ["1"]


def test_a_fault_that_only_taps_bring_about_is_not_the_models():
    def target(program):
        if len(program.graph_signature.user_outputs) > 1:
            program.state_dict["2.weight"].data.neg_()
        return program.module()

    diagnosis = inspector.locate(perceptron(), X, on=target)
    assert diagnosis.verdict == "healthy"
    assert "a fault that the run without taps does not have" in " ".join(repr(diagnosis).split())


def test_a_fault_that_no_output_shows_on_these_inputs_is_still_found():
    model = perceptron()
    model[4].weight.data[:, 3] = 0

    def target(program):
        program.state_dict["2.bias"].data[3] += 1
        return program.module()

    assert inspector.locate(model, X, on=target).findings["module"].tolist() == ["2"]
