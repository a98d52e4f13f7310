"""A failed comparison in one file: both sides and the tolerance. It opens with torch.load(weights_only=True)."""

import io
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from inspector.comparing.outcome import Outcome
from inspector.comparing.tolerance import Tolerance, bounds, stated
from inspector.exceptions import InspectorError

_KEY, _VERSION = "inspector.comparison", 1

Named = dict[str, torch.Tensor]


def pack_failure(outcomes: dict[str, Outcome], tolerance: Tolerance, **extras: Any) -> bytes:
    """Functions cannot be stored safely, so the file's "custom" names the metrics, and other values, left out."""
    actual = {name: outcome.actual for name, outcome in outcomes.items() if outcome.actual is not None}
    actual |= {name: outcome.quantized for name, outcome in outcomes.items() if outcome.quantized is not None}
    expected = {name: outcome.expected for name, outcome in outcomes.items() if outcome.expected is not None}
    custom = [bound.name for bound in bounds(tolerance) if bound.function]
    custom += [name for name, outcome in outcomes.items() if outcome.failures and name not in actual | expected]
    sides = {
        side: {name: tensor.cpu().clone() for name, tensor in tensors.items()}  # a view would bring its whole storage
        for side, tensors in (("actual", actual), ("expected", expected))
    }
    settings = stated(replace(tolerance, at_least=None, at_most=None))
    torch.save({_KEY: _VERSION, **sides, "tolerance": settings, "custom": custom, **extras}, file := io.BytesIO())
    return file.getvalue()


def is_failure(content: Any) -> bool:
    return isinstance(content, dict) and _KEY in content


def unpack_failure(content: dict[str, Any], name: str) -> tuple[Named, Named, Tolerance, list[str]]:
    if content[_KEY] != _VERSION:
        raise InspectorError(f"{name}: saved in format {content[_KEY]!r}, and we read {_VERSION}; update inspector")
    try:
        return (
            dict(content["actual"]),
            dict(content["expected"]),
            Tolerance(**content["tolerance"]),
            list(content["custom"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InspectorError(f"{name}: a damaged comparison ({error!r}); save it again") from None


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


@dataclass(frozen=True)
class Failure:
    """A call that failed validation."""

    outcomes: dict[str, Outcome]
    tolerance: Tolerance
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    function: Any  # None unless the arguments are just as it got them


def failed_call_files(row: dict[str, Any], failure: Failure) -> dict[str, bytes]:
    """The test calls the function if it can import it, and the arguments were all plain data on the host."""
    outcomes, tolerance, arguments, function = failure.outcomes, failure.tolerance, failure.arguments, failure.function
    stem = re.sub(r"\W+", "_", f"{row['name']}_{row['call']}", flags=re.ASCII)[-80:]
    importable = function is not None and function.__qualname__.isidentifier() and function.__module__ != "__main__"
    # The file keeps only returned tensors, and no custom metrics.
    plain = all(outcome.actual is not None and not name.startswith("argument ") for name, outcome in outcomes.items())
    plain &= not (tolerance.at_least or tolerance.at_most)
    callable_ = importable and plain and all(_stored(leaf) is leaf for leaf in tree_leaves(arguments))
    body = _CALLED.format(module=function.__module__, name=function.__qualname__) if callable_ else _RECORDED
    args, kwargs = tree_map(_stored, arguments)
    output, reference = (_nested(outcomes, side) for side in ("actual", "expected"))
    code = _CASE.format(about={key: row[key] for key in ("name", "caller", "failure")}, data=f"{stem}.pt", body=body)
    return {
        f"{stem}.pt": pack_failure(outcomes, tolerance, args=args, kwargs=kwargs, output=output, reference=reference),
        f"test_{stem}.py": (code if callable_ else code.replace("import importlib\n", "")).encode(),
    }


def _nested(outcomes: dict[str, Outcome], side: str) -> Any:
    """One side's tensors, in dictionaries that pair with the output's own containers."""
    tree: dict[str, Any] = {}
    for name, outcome in outcomes.items():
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
