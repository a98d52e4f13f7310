"""Models that are awkward for a target, and a check of a target against the eager model."""

import copy
import signal
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.register_buffer("cache", torch.zeros(4, 8))

    def forward(self, x, position):
        self.cache.index_copy_(0, position, self.project(x))
        return self.cache.sum(0)


def cache_calls():
    return [((torch.randn(1, 8), torch.tensor([position])), {}) for position in range(3)]


class Tangle(nn.Module):
    """Takes, writes and returns a value of every kind."""

    def __init__(self, first_total=0.0):
        super().__init__()
        self.register_buffer("total", torch.full((3,), first_total))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64), persistent=False)
        self.register_buffer("fixed", torch.arange(3.0))

    def forward(self, input, unused, pair, *, scratch, times, factor, flag, mode, mask):
        with torch.no_grad():
            self.total.add_(input)
        self.steps.add_(1)
        scratch[1:].mul_(2)
        result = (pair["a"] - pair["b"]) * times * factor + self.total
        if flag and mode == "plain" and mask is None:
            result = result.relu_()
        return result, result, input, self.fixed, self.total, scratch, self.steps * 2, None, 7


def tangled_calls():
    def call(order):
        pair = {key: torch.randn(3) for key in "ab"[::order]}
        keywords = {"scratch": torch.randn(3), "times": 2, "factor": 0.1, "flag": True, "mode": "plain", "mask": None}
        return (torch.randn(3), torch.randn(2), pair), dict(list(keywords.items())[::order])

    return [call(1), call(-1), call(1)]


class Sizes(nn.Module):
    def forward(self, x):
        return torch.cat([x, x + 1]), x.shape[0] * 2


def export_sizes():
    return torch.export.export(Sizes(), (torch.randn(4, 3),), dynamic_shapes=({0: torch.export.Dim("rows", max=9)},))


LAYOUTS = {
    "contiguous": lambda: torch.randn(2, 3, 4, 5),
    "channels-last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(2, 3, 5, 4).mT,
    "sliced": lambda: torch.randn(2, 3, 4, 11)[..., 1::2],
    "expanded": lambda: torch.randn(1, 3, 1, 5).expand(2, 3, 4, 5),
}


def assert_behaves_like(model, target, calls, program=None):
    """Checks the outputs and the writes to inputs of each call, after the last call. Returns the target's function."""
    witness = copy.deepcopy(model)
    function = target(program or torch.export.export(copy.deepcopy(model), *calls[0]))
    actual, expected = [], []
    for call in calls:
        arguments, keywords = _cloned(call)
        with torch.no_grad():
            outputs = tree_leaves(witness(*arguments, **keywords))
        expected.append([_cloned(outputs), (arguments, keywords)])
        arguments, keywords = call
        actual.append([function(*arguments, **keywords), call])
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if torch.is_tensor(wanted):
            torch.testing.assert_close(got, wanted)
        else:
            assert (type(got), got) == (type(wanted), wanted)
    return function


def _cloned(values):
    return tree_map_only(torch.Tensor, torch.clone, values)


class Interrupt(BaseException):
    pass


@contextmanager
def interrupted_after(seconds):
    """Raises from a signal handler, as Ctrl-C does, and expects the block to end by that."""

    def interrupt(*_):
        raise Interrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with pytest.raises(Interrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
