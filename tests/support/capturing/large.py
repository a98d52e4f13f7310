#!/usr/bin/env python
"""The captures of benchmarks/scale.py and cost.py: `python large.py FOLDER CASE...`."""

from functools import partial

import torch
from capture import main
from make_corpus import Gpt, Pretrained, resnet50, single, tokens
from torch import nn


class Step(nn.Module):
    """Four nodes."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return torch.tanh(x * self.gain + x) - 0.1


class Recurrent(nn.Module):
    """Export unrolls it, and every node then has the same debug handle."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8)

    def forward(self, x):
        return self.lstm(x)[0]


def unrolled(steps, **options):
    return single(f"an LSTM over {steps} steps", Recurrent(), (torch.randn(steps, 1, 8),), buffer_bytes=0, **options)


def chain(nodes, shape, **options):
    model = nn.Sequential(*(Step(shape[-1]) for _ in range(nodes // 4)))
    return single(f"a chain of {nodes} nodes", model, (torch.randn(shape),), **options)


def megabytes(total):
    """In tensors of 32 MB."""
    return chain(total // 128 * 4 + 4, (8000, 1000), buffer_bytes=(total + 300) * 10**6)


def language(name, layer, xnnpack, faulty):
    def weaken_a_channel(model):
        model.get_submodule(layer).weight[:, 7] *= 0.9

    model = Pretrained("AutoModelForCausalLM", name, use_cache=False).float()
    fault = {"fault": weaken_a_channel, "culprits": [layer]} if faulty else {}
    return single(name, model, (torch.randint(1000, 9000, (1, 16)),), xnnpack=xnnpack, buffer_bytes=2 << 30, **fault)


LANGUAGE_MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "model.transformer.h.3.mlp.c_proj"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.model.layers.17.mlp.down_proj"),
}
CASES = {
    "resnet50_int8": lambda: single("ResNet-50 in int8, delegated", *resnet50(), int8=True, xnnpack=True),
    **{f"lstm_{steps}": partial(unrolled, steps) for steps in (30, 300)},
    **{f"lstm_{steps}_xnnpack": partial(unrolled, steps, xnnpack=True) for steps in (10, 100)},
    "events_10x": lambda: single("about twelve million events", Gpt(12), tokens(), 10_000, buffer_bytes=0),
    **{f"nodes_{count}": partial(chain, count, (4, 16)) for count in (2000, 20_000)},
    **{f"runs_{count}": lambda count=count: single("many runs", Gpt(), tokens(), count) for count in (50, 500)},
    **{f"megabytes_{total}": partial(megabytes, total) for total in (800, 8000)},
    **{
        name + "_xnnpack" * xnnpack + "_fault" * faulty: partial(language, *model, xnnpack, faulty)
        for name, model in LANGUAGE_MODELS.items()
        for xnnpack in (False, True)
        for faulty in (False, True)
    },
}

if __name__ == "__main__":
    main(CASES)
