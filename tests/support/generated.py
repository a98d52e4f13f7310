"""Strategies for models, ways to call them and faults, so that `locate` is tried on cases that nobody chose.

The witness of a fault is the eager model with the same fault in it. Nothing here uses the package.
"""

import collections
import copy
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

WIDTH = 8


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.act = nn.Linear(WIDTH, WIDTH), nn.GELU()

    def forward(self, x):
        return self.act(self.layer(x))


class Residual(Dense):
    def forward(self, x):
        hidden = self.layer(x).relu_()
        hidden += x
        return hidden


class Normed(Dense):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return x + super().forward(self.norm(x))


class RmsNormed(Dense):
    def forward(self, x):
        wide = x.to(torch.float32)
        return super().forward((wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype))


class Attention(Dense):
    def forward(self, x):
        heads = self.layer(x).unflatten(-1, (2, -1)).transpose(1, 2)
        return x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


class Convolved(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.act = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH), nn.ReLU(True)
        self.norm.running_var.uniform_(0.3, 1)

    def forward(self, x):
        return self.act(self.norm(self.layer(x.mT))).mT


class Frozen(Dense):
    def forward(self, x):
        with torch.no_grad():
            return super().forward(x)


class Remembering(Dense):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(WIDTH))

    def forward(self, x):
        self.memory.mul_(0.5).add_(self.layer(x).detach().mean((0, 1)))
        return x + self.memory


class Branching(Dense):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return torch.cond(x.abs().sum() > 0, lambda x: self.layer(x), lambda x: self.other(x), (x.contiguous(),))


class Deciding(Dense):
    """Export cannot follow it."""

    def forward(self, x):
        return super().forward(x) if x.abs().sum() > 0 else x


EXPORTABLE = (Dense, Residual, Normed, RmsNormed, Attention, Convolved, Frozen, Remembering, Branching)
Pair = collections.namedtuple("Pair", "x shift")


@dataclass
class Record:
    x: torch.Tensor
    shift: torch.Tensor


RETURNS = {
    "a tensor": lambda y: y,
    "nested": lambda y: {"mean": y.mean(1), "rest": [y, None, 3]},
    "a dataclass": lambda y: Record(y, y * 2),
    "with indices": lambda y: (y, y.argmax(-1)),
    "with a number": lambda y: (y, y.abs().max().item()),
}


class Net(nn.Module):
    def __init__(self, blocks, returns):
        super().__init__()
        self.blocks, self.returns = nn.Sequential(*(block() for block in blocks)), returns

    def forward(self, x, shift=None, gain=1.0):
        x, shift = (x.x, x.shift) if shift is None else (x, shift)
        return RETURNS[self.returns](self.blocks(x * gain + shift))


# Each gives a run in a form that `locate` takes.
WAYS_TO_CALL = {
    "arguments": lambda x, shift, run: (x, shift),
    "arrays": lambda x, shift, run: (x.numpy(), shift.numpy()),
    "keywords in any order": lambda x, shift, run: {"x": x, "shift": shift} if run else {"shift": shift, "x": x},
    "arguments or keywords": lambda x, shift, run: {"shift": shift, "x": x} if run else (x, shift),
    "arguments with keywords": lambda x, shift, run: ((x,), {"gain": 1.0, "shift": shift}),
    "a mapping": lambda x, shift, run: collections.UserDict(x=x, shift=shift),
    "a named tuple": lambda x, shift, run: (Pair(x, shift),),
    "a dataclass": lambda x, shift, run: Record(x, shift),
    "strided": lambda x, shift, run: (x.mT.contiguous().mT, shift),
}


@dataclass(frozen=True)
class Case:
    blocks: tuple
    returns: str
    way: str
    lengths: tuple  # of each run's sequences
    seed: int

    def model(self):
        torch.manual_seed(self.seed)
        return Net(self.blocks, self.returns).eval()

    def tensors(self):
        generator = torch.Generator().manual_seed(self.seed)
        return [[torch.randn(size, generator=generator) for size in ((2, n, WIDTH), (WIDTH,))] for n in self.lengths]

    def inputs(self):
        return [WAYS_TO_CALL[self.way](*tensors, run) for run, tensors in enumerate(self.tensors())]

    def plain_error(self, changed, dtype=torch.float32):
        """The largest relative error of a changed model's blocks, in a plain run beside the model's."""
        sound, errors = self.model(), []
        with torch.no_grad():
            for x, shift in self.tensors():
                expected, actual = sound.blocks(x + shift), changed.blocks(x.to(dtype) + shift.to(dtype))
                errors.append(float((actual.float() - expected).norm() / expected.norm()))
        return max(errors)


def cases(blocks=EXPORTABLE):
    return st.builds(
        Case,
        st.lists(st.sampled_from(blocks), min_size=1, max_size=4).map(tuple),
        st.sampled_from(list(RETURNS)),
        st.sampled_from(list(WAYS_TO_CALL)),
        st.lists(st.integers(3, 6), min_size=1, max_size=3).map(tuple),
        st.integers(0, 2**16),
    )


CHANGES = {
    "negated": lambda weight: weight.neg_(),
    "scaled": lambda weight: weight.mul_(1.2),
    "one channel zeroed": lambda weight: weight[1].zero_(),
    "rolled": lambda weight: weight.copy_(weight.roll(1, 1)),
}


@dataclass(frozen=True)
class Fault:
    """In one block's layer or, with no `block`, in the kernel of every one."""

    change: str
    block: int | None

    def layers(self, case):
        blocks = range(len(case.blocks)) if self.block is None else [self.block % len(case.blocks)]
        return [f"blocks.{block}.layer" for block in blocks]

    def in_model(self, case):
        model = case.model()
        self._plant(case, model.state_dict())
        return model

    def in_target(self, case, target):
        def faulty(program):
            self._plant(case, program.state_dict)
            return target(program)

        return faulty

    def in_compiler(self, case):
        """A backend for torch.compile that knows the weights by their values, so it serves any graph."""
        sound, wrong = case.model().state_dict(), self.in_model(case).state_dict()
        pairs = [(sound[f"{layer}.weight"], wrong[f"{layer}.weight"]) for layer in self.layers(case)]

        def swapped(given):
            return next((new for old, new in pairs if torch.is_tensor(given) and torch.equal(given, old)), given)

        return lambda graph, examples: lambda *inputs: graph(*map(swapped, inputs))

    def _plant(self, case, weights):
        for layer in self.layers(case):
            CHANGES[self.change](weights[f"{layer}.weight"].data)


def faults():
    return st.builds(Fault, st.sampled_from(list(CHANGES)), st.none() | st.integers(0, 3))


def snapshot(model, inputs):
    """All that `locate` must leave as it is."""
    tensors = [leaf for run in inputs for leaf in torch.utils._pytree.tree_leaves(run) if torch.is_tensor(leaf)]
    attributes = [sorted(vars(module)) for module in model.modules()]
    return copy.deepcopy((model.state_dict(), tensors, torch.get_rng_state())), attributes
