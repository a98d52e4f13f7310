"""The facts that the analyses know of ATen's operators."""

import pytest
from cases import CORPUS
from graphs import node

from inspector.aten.facts import described, operator_facts
from inspector.dump import session_of
from inspector.ir.graph import Node
from inspector.ir.op_info import Grid, Indices, OpInfo, Variance


def test_a_node_that_no_reader_described_claims_nothing():
    assert Node("y", "aten.linear.default", (), ("y",)).info == OpInfo()


@pytest.mark.parametrize("name", ["cnn_int8_xnnpack", "channels_last", "kv_cache", "loop", "release_0_5"])
def test_the_reader_describes_every_node_as_it_ends_up(name):
    for one in session_of(CORPUS / name).recording.runs[0].graph.walk():
        assert one.info == described(one).info, one.name


@pytest.mark.parametrize(
    ("op", "arguments", "fact", "value"),
    [
        ("conv2d.default", {"groups": 4}, "mixes_channels", False),
        ("conv2d.default", {}, "mixes_channels", True),
        ("div.Tensor_mode", {"rounding_mode": "floor"}, "rounds_before_step", True),
        ("div.Tensor", {}, "rounds_before_step", False),
        ("softmax.int", {"dim": 0}, "summed_axis", 0),
        ("topk.default", {}, "indices", Indices(output=1, axis=-1)),
        ("layer_norm.default", {"normalized_shape": [4, 8]}, "variance", Variance(axes=(-2, -1))),
        (
            "quantized_decomposed.quantize_per_tensor.default",
            {"scale": 0.5, "zero_point": 3, "quant_min": -128, "quant_max": 127},
            "grid",
            Grid(0.5, 3, -128, 127),
        ),
        ("quantized_decomposed.quantize_per_tensor.tensor", {"scale": "chosen"}, "grid", None),
    ],
)
def test_arguments_decide_some_facts(op, arguments, fact, value):
    assert getattr(node("y", op, **arguments).info, fact) == value


def test_only_some_overloads_are_elementwise():
    ops = ["aten.max.other", "aten.max.dim", "aten.where.self", "aten.where.default", "vendor.relu.default"]
    assert [operator_facts(op).is_elementwise for op in ops] == [True, False, True, False, False]
