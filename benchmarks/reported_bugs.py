"""Ten public bug reports, each rebuilt inside a small model: seven wrong results and three crashes.

A case returns the arguments of `inspector.locate(model, inputs, on=target)`, the module that holds the faulty
operation, and the right verdict. STEPS and CAUSES have what is known beyond that. These answers are model-labelled:
they come from plain runs against eager PyTorch, made before `locate` saw any of the cases.
Made for torch 2.13.0, executorch 1.5.1, onnxruntime 1.32.0, onnxscript 0.7.2 and litert-torch 0.10.0, on x86-64.
"""

from collections import OrderedDict

import torch
from torch import nn

CASES = {}
STEPS = {
    "compile_untransposed_keys": "inductor",
    "compile_mirrored_update": "inductor",
    "compile_late_snapshot": "inductor",
    "compile_size_as_data": "dynamo",
    "onnx_scatter_mean": "translation",
    "onnx_accumulate_all_rows": "exporter optimizer",
    "onnx_widening_gain_run": "runtime optimizer",
    "xnnpack_tanh_gelu": "delegate",
    "portable_negative_pad_run": "kernel",
    "litert_padded_deconv_convert": "converter",
}
CAUSES = {
    "onnx_accumulate_all_rows": "other argument",
    "xnnpack_tanh_gelu": "other argument",
}


def _case(function):
    CASES[function.__name__] = function
    return function


def _made(build, target, module):
    torch.manual_seed(0)
    model, inputs = build()
    return {"model": model.eval(), "inputs": inputs, "target": target, "module": module, "verdict": "faulty"}


def _targets():
    import inspector

    return inspector.targets


def _compiled():
    torch.compiler.reset()
    return _targets().compiled()


def _xnnpack():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return _targets().executorch(partitioner=[XnnpackPartitioner()])


def _vision(**middle):
    layers = OrderedDict(
        stem=nn.Conv2d(3, 8, 3, padding=1),
        stem_act=nn.ReLU(),
        mix=nn.Conv2d(8, 8, 3, padding=1),
        **middle,
        refine=nn.Conv2d(8, 8, 3, padding=1),
        refine_act=nn.ReLU(),
        head=nn.Conv2d(8, 4, 1),
    )
    return nn.Sequential(layers), (torch.randn(2, 3, 8, 8) * 3,)


def _tokens(shape=(8,), **middle):
    layers = OrderedDict(
        embed=nn.Linear(12, 16),
        embed_act=nn.Tanh(),
        mix=nn.Linear(16, 16),
        **middle,
        up=nn.Linear(16, 32),
        up_act=nn.ReLU(),
        head=nn.Linear(32, 5),
    )
    return nn.Sequential(layers), (torch.randn(*shape, 12) * 3,)


class _SquareAttention(nn.Module):
    """The keys are square, and `order` says how they are laid out for the product."""

    def __init__(self, order):
        super().__init__()
        self.order = order
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        q, k, v = self.query(x), self.key(x), self.value(x)
        scores = q @ k.permute(self.order) * 0.5
        return scores.softmax(-1) @ v


@_case
def compile_untransposed_keys():
    """pytorch/pytorch#195320: the attention rewrite takes a permutation of the keys for their transpose."""
    return _made(lambda: _tokens((2, 2, 16), attention=_SquareAttention((0, 1, 2, 3))), _compiled(), "attention")


class _SymmetricMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cells", torch.randn(8, 16))
        self.register_buffer("slots", torch.arange(8))

    def forward(self, x):
        self.cells.index_add_(0, self.slots, x)
        self.cells.add_(self.cells.flip(0))
        return x + self.cells


@_case
def compile_mirrored_update():
    """pytorch/pytorch#198270: after an indexed write, adding a buffer's mirror to it reads rows already updated."""
    return _made(lambda: _tokens(memory=_SymmetricMemory()), _compiled(), "memory")


class _Momentum(nn.Module):
    """Keeps a running total, and what that total was one call earlier."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.randn(8, 16))
        self.register_buffer("earlier", torch.randn(8, 16))

    def forward(self, x):
        pushed = x + self.total - self.earlier
        self.earlier[0:, :] = self.total[0:, :]
        self.total.add_(x)
        return pushed


def _twice(model, inputs):
    return model, [inputs, (inputs[0].flip(0),)]


@_case
def compile_late_snapshot():
    """pytorch/pytorch#198131: a copy of one buffer into another is made after the source has been updated."""
    return _made(lambda: _twice(*_tokens(momentum=_Momentum())), _compiled(), "momentum")


class _MeanByCount(nn.Module):
    def forward(self, x):
        count = torch.Tensor(x.size()).fill_(1).sum()
        return x - x.abs().sum() / count


@_case
def compile_size_as_data():
    """pytorch/pytorch#196467: torch.Tensor(size) is traced with a plain tuple, so the sizes become the data."""
    return _made(lambda: _tokens(centre=_MeanByCount()), _compiled(), "centre")


class _GroupMeans(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("groups", (torch.arange(8) % 3)[:, None].repeat(1, 16))

    def forward(self, x):
        return x.new_zeros(3, 16).scatter_reduce(0, self.groups, x, "mean", include_self=False)


@_case
def onnx_scatter_mean():
    """onnx/onnx#5100: ONNX has no scatter that averages, and the exporter writes one that keeps a group's last row."""
    return _made(lambda: _tokens(pool=_GroupMeans()), _targets().onnxruntime(), "pool")


class _RowMessages(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(16, 16)
        self.register_buffer("receivers", torch.arange(8))

    def forward(self, x):
        return x.index_put((self.receivers,), self.message(x), accumulate=True)


@_case
def onnx_accumulate_all_rows():
    """microsoft/onnxscript#3049: a scatter that adds to every row in order is rewritten as an assignment."""
    return _made(lambda: _tokens(gather=_RowMessages()), _targets().onnxruntime(), "gather")


class _SoftSignCode(nn.Module):
    """Normalizes one feature, and spreads it over all features with a learned gain."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(16) + 0.5)

    def forward(self, x):
        lead = x[:, :1]
        unit = lead / (lead.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()
        return x + unit * self.gain


@_case
def onnx_widening_gain_run():
    """microsoft/onnxruntime#31980: a product that widens its input is fused into an RMS norm, which then refuses it."""
    return _made(lambda: _tokens(spread=_SoftSignCode()), _targets().onnxruntime(), "spread")


@_case
def xnnpack_tanh_gelu():
    """pytorch/executorch#22851: the delegate computes the exact GELU where the tanh form is asked for."""
    return _made(lambda: _vision(act=nn.GELU("tanh")), _xnnpack(), "act")


@_case
def portable_negative_pad_run():
    """pytorch/executorch#13554: padding that also crops fails. It was a bus error, and is now an error code."""
    return _made(lambda: _vision(shift=nn.ConstantPad2d((1, -2, -1, 2), 0.0)), _targets().executorch(), "shift")


@_case
def litert_padded_deconv_convert():
    """google-ai-edge/litert-torch#316: the converter cannot legalize a transposed convolution with this padding."""
    return _made(
        lambda: _vision(grow=nn.ConvTranspose2d(8, 8, 3, stride=2, padding=1, output_padding=1)),
        _targets().litert(),
        "grow",
    )
