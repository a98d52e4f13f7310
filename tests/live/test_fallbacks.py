"""The profile of a capture on ExecuTorch."""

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
