"""Models in float16 and bfloat16, whose dumps the runtime leaves malformed: `python narrow.py FOLDER CASE...`.

A case is named `<model>_<type>`, or `<model>_<type>_xnnpack` if delegated.
"""

from functools import partial

import make_corpus as corpus
import torch
import zoo
from capture import Case, main
from torch import nn
from torch.utils._pytree import tree_map_only


class Mixed(nn.Module):
    """Its middle is narrow, and its ends are float32."""

    def __init__(self, dtype):
        super().__init__()
        self.enter, self.middle, self.leave = nn.Linear(8, 12), corpus.Block(12).to(dtype), nn.Linear(12, 5)
        self.dtype = dtype

    def forward(self, x):
        hidden = self.middle(self.enter(x).relu().to(self.dtype))
        return self.leave(hidden.float()), hidden.argmax(-1), hidden


def narrowed(case, dtype, xnnpack):
    case.methods = {name: model.to(dtype) for name, model in case.methods.items()}
    case.runs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, case.runs)
    case.about, case.xnnpack, case.malformed = f"{case.about}, in {dtype}", xnnpack, True
    return case


class Once(nn.Module):
    """Only one of its tensors is narrow."""

    def __init__(self, dtype):
        super().__init__()
        self.mix, self.dtype = nn.Linear(8, 8), dtype

    def forward(self, x):
        return self.mix(x).to(self.dtype).float().sin()


def in_float32(model, repeats, xnnpack):
    runs = [("forward", (torch.randn(1, 3, 8),)) for _ in range(repeats)]
    return Case("healthy, with float32 inputs", {"forward": model}, runs, xnnpack=xnnpack, malformed=True)


FROM_CORPUS = ("cnn", "gpt", "kv_cache", "dynamic_shapes", "two_methods", "channels_last", "loop", "fault_channel")
WIDE = {name: corpus.CASES[name] for name in FROM_CORPUS} | {name: zoo.CASES[name] for name in zoo.MODELS}
MAKERS = {name: lambda *how, make=make: narrowed(make(), *how) for name, make in WIDE.items()} | {
    "mixed": lambda dtype, xnnpack: in_float32(Mixed(dtype), 3, xnnpack),
    "once": lambda dtype, xnnpack: in_float32(Once(dtype), 1, xnnpack),
}

CASES = {
    f"{name}_{kind}{suffix}": partial(make, getattr(torch, kind), bool(suffix))
    for name, make in MAKERS.items()
    for kind in ("float16", "bfloat16")
    for suffix in ("", "_xnnpack")
}

if __name__ == "__main__":
    main(CASES)
