"""A second opinion on a result that fails one of ONNX's node tests. It uses neither inspector nor the runtime.

The result is only rounded if it is no farther from the model in float64 than the standard's own formulas are, when
NumPy computes them in the test's type. The terms of a Fourier sum may come in any order, so it gets the worst case of
its rounding. None of that has a tolerance to choose.
"""

import copy
from functools import partial
from unittest import mock

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

NARROW = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def is_only_rounded(failed, model, written_out, feeds):
    """`failed` has outputs by position. `written_out` is the model with ONNX's function in place of its node."""
    wide = {name: one.astype(float) if "float" in one.dtype.name else one for name, one in feeds.items()}
    exact = ReferenceEvaluator(in_float64(model)).run(None, wide)
    transforms = {name: partial(at_worst, getattr(np.fft, name)) for name in ("fft", "ifft", "irfft")}
    with mock.patch.multiple(np.fft, **transforms):
        by_formula = ReferenceEvaluator(written_out, new_ops=[LogSoftmax]).run(None, feeds)
    return all(distance(failed[at], exact[at]) <= distance(by_formula[at], exact[at]) < np.inf for at in failed)


def distance(values, exact):
    """The L2 error. It is infinite for another shape, or for a NaN or Inf on one side."""
    values, exact = np.asarray(values).astype(float), np.asarray(exact).astype(float)
    if values.shape != exact.shape:
        return np.inf
    differs = (values != exact) & ~(np.isnan(values) & np.isnan(exact))
    return np.linalg.norm(np.nan_to_num(values[differs] - exact[differs], nan=np.inf, posinf=np.inf, neginf=np.inf))


def in_float64(model):
    model = copy.deepcopy(model)
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type in NARROW:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i in NARROW:
            attribute.i = TensorProto.DOUBLE
        elif attribute.t.data_type in NARROW:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(float)))
    return model


# onnx.reference computes the following more exactly than the standard writes them, by log1p and by NumPy's FFT.


class LogSoftmax(OpRun):
    def _run(self, x, axis=-1):
        shifted = x - x.max(axis, keepdims=True)
        return (shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)),)


def at_worst(transform, x, n, axis):
    """A transform is a sum of n products. That is off by at most n roundoffs of the sum of their sizes."""
    sizes = np.abs(x).sum(axis, keepdims=True)
    sizes = sizes if transform.__name__ == "fft" else sizes / n
    return transform(x.astype(complex), n, axis) + n * np.finfo(x.dtype).eps / 2 * sizes
