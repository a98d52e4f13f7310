"""A failed call of a validated function, as a pytest case."""

import re
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from inspector.results.comparison import Comparison

_CASE = '''\
"""A call that failed validation. `inspector compare` opens its data file too."""

import importlib
from pathlib import Path

import torch

import inspector

ABOUT = {about!r}

CASE = torch.load(Path(__file__).with_name({data!r}), weights_only=True)


def implementation(*args, **kwargs):
{body}


def test_call():
    output = implementation(*CASE["args"], **CASE["kwargs"])
    inspector.assert_close(output, CASE["reference"], **CASE["tolerance"])
'''
_CALLED = """\
    function = getattr(importlib.import_module({module!r}), {name!r})
    return getattr(function, "__wrapped__", function)(*args, **kwargs)"""
_RECORDED = """\
    # Call your code here. Until then, this is what it returned.
    return CASE["output"]"""


def failed_call_files(
    row: dict[str, Any], comparison: Comparison, arguments: tuple[tuple[Any, ...], dict[str, Any]], function: Any
) -> dict[str, bytes]:
    """The test calls the function if it can import it, and the arguments were all plain data on the host."""
    stem = re.sub(r"\W+", "_", f"{row['name']}_{row['call']}", flags=re.ASCII)[-80:]
    importable = function is not None and function.__qualname__.isidentifier() and function.__module__ != "__main__"
    # The file keeps only returned tensors, and no custom metrics.
    plain = all(
        outcome.actual is not None and not name.startswith("argument ")
        for name, outcome in comparison._outcomes.items()
    )
    plain &= not (comparison.tolerance.at_least or comparison.tolerance.at_most)
    callable_ = importable and plain and all(_stored(leaf) is leaf for leaf in tree_leaves(arguments))
    body = _CALLED.format(module=function.__module__, name=function.__qualname__) if callable_ else _RECORDED
    args, kwargs = tree_map(_stored, arguments)
    output, reference = (_nested(comparison, side) for side in ("actual", "expected"))
    code = _CASE.format(about={key: row[key] for key in ("name", "caller", "failure")}, data=f"{stem}.pt", body=body)
    return {
        f"{stem}.pt": comparison._packed(args=args, kwargs=kwargs, output=output, reference=reference),
        f"test_{stem}.py": (code if callable_ else code.replace("import importlib\n", "")).encode(),
    }


def _nested(comparison: Comparison, side: str) -> Any:
    """One side's tensors, in dictionaries that pair with the output's own containers."""
    tree: dict[str, Any] = {}
    for name, outcome in comparison._outcomes.items():
        *branches, leaf = ["", *filter(None, name.split("."))]
        level = tree
        for branch in branches:
            level = level.setdefault(branch, {})
        level[leaf] = _stored(getattr(outcome, side))
    return tree[""]


def _stored(value: Any) -> Any:
    """What opens without running code."""
    if isinstance(value, np.ndarray | np.generic):
        return torch.as_tensor(value)
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return value if value is None or type(value) in (bool, int, float, complex, str, torch.dtype) else repr(value)
