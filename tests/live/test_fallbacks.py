"""The profile of a capture on ExecuTorch and on ONNX Runtime."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import inspector


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.pool, self.second = nn.Conv2d(3, 4, 3), nn.AvgPool2d(2, ceil_mode=True), nn.Conv2d(4, 4, 3)

    def forward(self, x):
        x = self.second(self.pool(self.first(x)))
        return nn.functional.scaled_dot_product_attention(x, x, x)


def test_fallbacks_have_their_reasons_copies_and_remedy(tmp_path, command):
    on = inspector.targets.executorch(partitioner=[XnnpackPartitioner()])
    dump = inspector.capture(Attending().eval(), torch.randn(1, 3, 16, 16), tmp_path, on=on, taps=True, repeats=2)
    by_op, fallbacks = dump.profile(), dump.profile(by="fallback").set_index("op")
    assert {"first", "pool", "second"} <= set(by_op["module"])
    assert by_op["share"].sum() == pytest.approx(1)

    pool, attention = fallbacks.loc["avg_pool2d"], fallbacks.loc["scaled_dot_product_attention"]
    assert pool[["module", "calls", "copies"]].tolist() == ["pool", 1, 2]  # out of NHWC, and back
    assert pool["reason"] == "avg_pool2d: ceil mode is not supported"
    assert {"where", "eq", "logical_not"} <= set(attention["kernels"].split(", "))
    assert "no rule" in attention["reason"]
    assert fallbacks["remedy"].dropna().index.tolist() == ["scaled_dot_product_attention"]

    text = command("profile", tmp_path)[1]
    assert "ceil mode is not supported" in text
    assert "inflates" not in text
    inspector.report(dump).save(tmp_path / "page.html")
    assert "attn_implementation" in (tmp_path / "page.html").read_text()


class Branching(Attending):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x, side):
        side = side.erf().sinh()  # the runtime puts these between the first convolution and the pool
        x = self.second(self.pool(self.first(x))).flatten(2)[0].T
        return self.attention(x, x, x)[1].argmax(-1), side


def test_a_copy_counts_for_the_fallback_that_causes_it(tmp_path):
    on = inspector.targets.executorch(partitioner=[XnnpackPartitioner()])
    dump = inspector.capture(Branching().eval(), (torch.randn(1, 3, 16, 16), torch.randn(3, 4)), tmp_path, on=on)
    fallbacks = dump.profile(by="fallback").set_index("op")
    assert fallbacks["copies"][["avg_pool2d", "erf", "sinh", "argmax"]].tolist() == [2, 0, 0, 0]
    assert fallbacks["calls"]["multi_head_attention_forward"] == 1


def test_onnxruntime_charges_a_fused_convolution_to_the_convolution(tmp_path):
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Mish()).eval()
    profile = inspector.capture(model, torch.randn(1, 32, 8, 8), tmp_path, on=inspector.targets.onnxruntime()).profile()
    modules = profile[profile["kind"] == "kernel"].set_index("op")["module"]
    assert modules.filter(like="Conv").tolist() == ["0"]
    assert modules.notna().all()
