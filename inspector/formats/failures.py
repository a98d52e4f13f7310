"""A failed comparison in one file: both sides and the tolerance. It opens with torch.load(weights_only=True)."""

import io
from dataclasses import replace
from typing import Any

import torch

from inspector.exceptions import InspectorError
from inspector.numerics.tolerance import Tolerance, stated

_KEY, _VERSION = "inspector.comparison", 1

Named = dict[str, torch.Tensor]


def pack_failure(actual: Named, expected: Named, tolerance: Tolerance, custom: list[str], **extras: Any) -> bytes:
    """Functions cannot be stored safely, so `custom` names the metrics, and other values, that are left out."""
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
