"""Models that stress the mapper and the replay: `python zoo.py FOLDER CASE...`.

Each is captured on CPU kernels under its own name, and delegated as `<name>_xnnpack`.
"""

import torch
from capture import Case, main
from torch import nn
from torch.nn import functional as F


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.rnn, self.head = cell(8, 8, batch_first=True), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class Inverted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.expand, self.project = nn.Conv2d(width, 2 * width, 1), nn.Conv2d(2 * width, width, 1)
        self.depthwise = nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width)
        self.gate = nn.Conv2d(2 * width, 2 * width, 1)

    def forward(self, x):
        hidden = F.relu6(self.depthwise(F.hardswish(self.expand(x))))
        return x + self.project(hidden * self.gate(F.adaptive_avg_pool2d(hidden, 1)).sigmoid())


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8)
        self.blocks, self.head = nn.Sequential(Inverted(8), Inverted(8)), nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.blocks(self.norm(self.stem(x)).relu()).mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.down = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, padding=1)
        self.norm, self.up = nn.GroupNorm(4, 16), nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.leave = nn.Conv2d(32, 3, 3, padding=1)

    def forward(self, x):
        skip = F.leaky_relu(self.enter(x))
        low = F.silu(self.norm(self.down(F.avg_pool2d(skip, 2))))
        wide = F.interpolate(low, scale_factor=2.0, mode="bilinear")
        return self.leave(torch.cat([skip, self.up(low), wide], 1))


class Rms(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight


class LlamaLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = Rms(width), Rms(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x, angles):
        hidden = self.norm1(x)
        q, k, v = (f(hidden).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (t * angles.cos() + torch.cat([-t[..., 4:], t[..., :4]], -1) * angles.sin() for t in (q, k))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        hidden = self.norm2(x)
        return x + self.down(F.silu(self.gate(hidden)) * self.up(hidden))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.layers = nn.ModuleList(LlamaLayer(16) for _ in range(2))
        self.register_buffer("angles", torch.outer(torch.arange(8.0), torch.rand(8)), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.angles)
        return self.head(x)


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.middle = nn.Conv1d(4, 16, 5, padding=2), nn.Conv1d(8, 16, 3, padding=2, dilation=2)
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 6)

    def forward(self, x):
        hidden = F.elu(self.middle(F.glu(self.front(x), 1)))
        return self.head(self.norm(hidden.transpose(1, 2))).log_softmax(-1)


class Ranking(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 12)

    def forward(self, x):
        scores = self.score(x).relu()
        best = scores.topk(8)
        return best.values, best.indices, scores.argmax(-1), *scores.max(0), scores > 0.1, scores.cumsum(1)


class Mutating(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x, scratch):
        self.total.add_(self.mix(x))
        scratch.mul_(2)
        return (self.total + scratch).tanh()


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, pair, named):
        hidden = self.mix((pair[0] - pair[1]).view(2, 2, 4))
        return {"sum": hidden + named["shift"], "same": pair[0]}, hidden.to(torch.int32), 3


class Branches(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda t: (t + t).sin(), lambda t: (t + t.cos()).sin(), (x,)) - x


class Scan(nn.Module):
    def forward(self, start, rows):
        from torch._higher_order_ops.scan import scan

        return scan(lambda carry, row: ((carry + row).tanh(), carry * row), start, rows)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    for parameter in model.layers[1].parameters():  # the layers start as copies of each other
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def perceptron():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 16))


def rand(*shape):
    return (torch.randn(*shape),)


# name -> a model and the arguments of its runs
MODELS = {
    "lstm": lambda: (Recurrent(nn.LSTM), [rand(2, 3, 8)]),
    "gru": lambda: (Recurrent(nn.GRU), [rand(2, 3, 8)]),
    "mobile": lambda: (Mobile(), [rand(2, 3, 16, 16)]),
    "unet": lambda: (UNet(), [rand(1, 3, 16, 16)]),
    "llama": lambda: (Llama(), [(torch.randint(32, (1, 8)),)]),
    "encoder": lambda: (encoder(), [rand(2, 8, 16)]),
    "speech": lambda: (Speech(), [rand(2, 4, 24)]),
    "perceptron": lambda: (perceptron(), [rand(8, 64)]),
    "ranking": lambda: (Ranking(), [rand(4, 8)]),
    "mutating": lambda: (Mutating(), [rand(2, 4) + rand(2, 4) for _ in range(3)]),
    "nested": lambda: (Nested(), [(rand(4, 4) + rand(4, 4), {"shift": torch.randn(4)})]),
    "branches": lambda: (Branches(), [(torch.rand(4),), (-torch.rand(4),)]),
    "scan": lambda: (Scan(), [rand(4) + rand(3, 4)]),
}


def case(name, **options):
    model, inputs = MODELS[name]()
    return Case(f"healthy {name}", {"forward": model}, [("forward", args) for args in inputs], **options)


CASES = {
    name + suffix: lambda name=name, suffix=suffix: case(name, xnnpack=bool(suffix))
    for name in MODELS
    for suffix in ("", "_xnnpack")
}

if __name__ == "__main__":
    main(CASES)
