"""Targets that compute their products as narrow hardware does, and do not say so."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = ("mm", "addmm", "bmm", "convolution")


class _Products(TorchDispatchMode):
    def __init__(self, compute):
        super().__init__()
        self.compute = compute

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_product = operator.__name__.partition(".")[0] in PRODUCTS
        return self.compute(operator, args) if is_product else operator(*args, **kwargs or {})


def _with_products(compute, program):
    module = program.module()

    def run(*inputs):
        with _Products(compute):
            return module(*inputs)

    return run


def in_bfloat16(truncates):
    """It takes float32, and narrows what goes into and out of each product."""

    def narrowed(value):
        if not (torch.is_tensor(value) and value.dtype == torch.float32):
            return value
        return (value.view(torch.int32) & -(2**16)).view(torch.float32) if truncates else value.bfloat16().float()

    return lambda program: _with_products(lambda operator, args: narrowed(operator(*map(narrowed, args))), program)


def summing_in_float16(program):
    def compute(operator, args):
        if operator is not torch.ops.aten.mm.default:
            return operator(*args)
        total = args[0].new_zeros(len(args[0]), args[1].shape[1])
        for column, row in zip(args[0].T, args[1], strict=True):
            total += column[:, None] * row
        return total

    return _with_products(compute, program)
