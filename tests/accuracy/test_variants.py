"""A cause by experiment: the operator with one thing changed gives what the device did."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import inspector

X = inspector.testing.make_tensor((2, 4, 6, 6), low=-2, high=2, seed=0)
MASK = torch.ones(6, 6, dtype=torch.bool).tril()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def cause(right, wrong, tmp_path):
    def target(program):
        def function(x):
            return wrong(x)

        function.backend = "cpu"
        return function

    return (
        inspector.capture(Apply(right), X, tmp_path, on=target)
        .diagnose()
        .findings.iloc[0][["cause", "evidence"]]
        .tolist()
    )


def attention(x, **options):
    return functional.scaled_dot_product_attention(x, x.sin(), x.cos(), **options)


@pytest.mark.parametrize(
    ("right", "wrong", "evidence"),
    [
        (lambda x: x.softmax(-1), lambda x: x.softmax(1), "softmax with dim=1, not dim=-1"),
        (lambda x: x.flip([2]), lambda x: x.flip([3]), "flip with dims=[3], not dims=[2]"),
        (lambda x: functional.elu(x, 0.3), functional.elu, "elu with alpha=1, not alpha=0.3"),
        (
            functional.gelu,
            lambda x: functional.gelu(x, approximate="tanh"),
            "approximate='tanh', not approximate='none'",
        ),
        (lambda x: x.var(-1), lambda x: x.var(-1, False), "var with unbiased=False, not unbiased=True"),
        (lambda x: attention(x, attn_mask=MASK), attention, "scaled_dot_product_attention with no attn_mask"),
        (lambda x: attention(x, is_causal=True), attention, "is_causal=False, not is_causal=True"),
        (lambda x: x.sin() - x.cos(), lambda x: x.cos() - x.sin(), "sub with its operands exchanged"),
        (
            lambda x: functional.pad(x, [1] * 4, "reflect"),
            lambda x: functional.pad(x, [1] * 4, "replicate"),
            "pad with mode='replicate', not mode='reflect'",
        ),
        (
            lambda x: functional.interpolate(x, scale_factor=1.4, mode="bilinear"),
            lambda x: functional.interpolate(x, size=8, mode="bilinear"),
            "its scale taken from the sizes",
        ),
        (
            lambda x: functional.mse_loss(x, x.sin()).expand(3),
            lambda x: functional.mse_loss(x, x.sin(), reduction="sum").expand(3),
            "mse_loss with reduction=2, not reduction=1",
        ),
    ],
)
def test_another_argument(right, wrong, evidence, tmp_path):
    name, said = cause(right, wrong, tmp_path)
    assert name == "other argument"
    assert evidence in said


@pytest.mark.parametrize(
    ("right", "wrong", "dropped"),
    [
        (lambda x: x.cumsum(0).sin(), lambda x: x.sin(), "cumsum"),
        (lambda x: (x.relu() + 1e-10).log(), lambda x: x.relu().log(), "add"),
        (lambda x: functional.layer_norm(x.exp(), [6]), lambda x: x.exp(), "layer_norm"),
    ],
)
def test_a_dropped_operator(right, wrong, dropped, tmp_path):
    assert cause(right, wrong, tmp_path) == [
        "dropped operator",
        f"it equals the result with {dropped} skipped, and its input passed on",
    ]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: x.softmax(-1), lambda x: (1.001 * x).softmax(1)),  # near to another axis, but not that
        (lambda x: x.abs().log(), lambda x: x.abs().masked_fill(x.abs() < 0.1, 0).log()),  # log(0) is no overflow
        (
            lambda x: x[0, 0].sum(0).argmax()[None],
            lambda x: x[0, 0].sum(1).argmax()[None] + 1,
        ),  # one integer fits by chance
    ],
)
def test_unknown_comes_before_something_false(right, wrong, tmp_path):
    assert cause(right, wrong, tmp_path)[0] == "unknown"


def test_trying_a_batch_norm_in_training_leaves_its_statistics_alone():
    program = torch.export.export(nn.BatchNorm2d(4).eval(), (X,))
    diagnosis = inspector.locate(program, X, on=lambda given: lambda x: [one.sin() for one in given.module()(x)])
    assert diagnosis.verdict == "faulty"
    assert program.state_dict["running_mean"].tolist() == [0] * 4
    torch.testing.assert_close(diagnosis.dump.reference("batch_norm"), program.module()(X))
    torch.testing.assert_close(program.module()(X), X / (1 + 1e-5) ** 0.5)
