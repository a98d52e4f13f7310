"""What a comparison must meet, as data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch

from inspector.exceptions import InspectorError
from inspector.numerics.closeness import Closeness
from inspector.numerics.names import LIKENESSES, METRICS

CustomMetric = Callable[[torch.Tensor, torch.Tensor], Any]


@dataclass(frozen=True)
class Bound:
    name: str
    limit: float
    at_least: bool
    function: CustomMetric | None = None

    def admits(self, value: float) -> bool:
        return value >= self.limit if self.at_least else value <= self.limit


@dataclass(frozen=True, kw_only=True, repr=False)
class Tolerance:
    """With no arguments: torch's defaults for the element type, and exact for integers and bool.

    Attributes:
        atol, rtol: each element may be off by `atol + rtol * |expected|`. If only one is given, the other is 0.
        combine: "both" fails an element only when it exceeds both `atol` and `rtol * |expected|`.
        qtol: quantization steps of size `scale` that are added to `atol`. For integers a step is 1.
        max_abs ... nonfinite: bounds on metrics: at least so much for `snr_db`, `cosine` and `pcc`, at most for the
            others. With bounds and no `atol`, `rtol` or `qtol`, finite elements are not judged one by one.
        at_least, at_most: bounds on your own metrics, as {function(actual, expected): limit}.
        equal_nan: whether the same NaN or Inf on both sides is equal.
        saturate: clamp the reference to the range of the actual tensor's type, or of the type given here. For a
            float tensor and an integer type, that range is dequantized with `scale` and `zero_point`.
        clean: in the reference, make NaN and values under one step 0, and Inf the end of that range, or else 0.
    """

    atol: float | None = None
    rtol: float | None = None
    combine: Literal["sum", "both"] = "sum"
    qtol: float | None = None
    scale: float | None = None
    zero_point: int = 0
    max_abs: float | None = None
    mean_abs: float | None = None
    max_rel: float | None = None
    mse: float | None = None
    rel_l2: float | None = None
    snr_db: float | None = None
    cosine: float | None = None
    pcc: float | None = None
    mismatches: int | None = None
    nonfinite: int | None = None
    at_least: Mapping[CustomMetric, float] | None = None
    at_most: Mapping[CustomMetric, float] | None = None
    equal_nan: bool = True
    saturate: bool | torch.dtype = False
    clean: bool = False

    def __post_init__(self) -> None:
        for name in ("atol", "rtol", "qtol", "scale", *METRICS):
            if (value := getattr(self, name)) is not None:
                number = float(value)
                if number != number or (number < 0 and name not in LIKENESSES) or (name, number) == ("scale", 0):
                    raise InspectorError(f"{name}={value!r} is no tolerance; give a positive number")
                object.__setattr__(self, name, value if type(value) is int else number)
        if self.combine not in ("sum", "both"):
            raise InspectorError(f"combine={self.combine!r} is no rule; choose 'sum' or 'both'")
        if not all(map(callable, [*(self.at_least or ()), *(self.at_most or ())])):
            raise InspectorError("at_least and at_most take functions; bound a built-in metric by name, as pcc=0.99")

    def __repr__(self) -> str:
        return f"Tolerance({', '.join(f'{name}={value!r}' for name, value in stated(self).items())})"


def stated(tolerance: Tolerance) -> dict[str, Any]:
    """The settings that are not the defaults."""
    values = ((field, getattr(tolerance, field.name)) for field in fields(tolerance))
    return {field.name: value for field, value in values if value is not field.default and value != field.default}


def bounds(tolerance: Tolerance) -> list[Bound]:
    limits = {name: limit for name in METRICS if (limit := getattr(tolerance, name)) is not None}
    found = [Bound(name, limit, name in LIKENESSES) for name, limit in limits.items()]
    for custom, at_least in ((tolerance.at_least, True), (tolerance.at_most, False)):
        for function, limit in (custom or {}).items():
            name = getattr(function, "__name__", "custom").strip("<>")
            while name in (*METRICS, *(bound.name for bound in found)):  # as every lambda would be
                name += "_"
            found.append(Bound(name, limit, at_least, function))
    return found


def judges_elements(tolerance: Tolerance) -> bool:
    """A bound on `mismatches` allows some, and so takes the place of judging each."""
    return tolerance.mismatches is None and (_is_explicit(tolerance) or not bounds(tolerance))


def closeness(tolerance: Tolerance, actual: torch.dtype, expected: torch.dtype) -> Closeness:
    rule = Closeness.default(actual, expected)
    if _is_explicit(tolerance):
        rule = Closeness(tolerance.rtol or 0.0, tolerance.atol or 0.0)
    if tolerance.qtol:
        # Two neighbouring levels, once dequantized, are a step apart only to within float32's rounding.
        slack = torch.finfo(torch.float32).eps if actual.is_floating_point or expected.is_floating_point else 0
        steps = tolerance.qtol * step(tolerance, actual, "qtol")
        rule = Closeness(rule.rtol + slack, rule.atol + steps * (1 + slack))
    return replace(rule, either=tolerance.combine == "both", equal_nan=tolerance.equal_nan)


def step(tolerance: Tolerance, actual: torch.dtype, needed_by: str) -> float:
    if not actual.is_floating_point:
        return 1.0
    if tolerance.scale is None:
        raise InspectorError(f"{needed_by} needs the size of a quantization step; give scale=")
    return tolerance.scale


def prepared(tolerance: Tolerance, actual: torch.dtype, expected: torch.Tensor) -> torch.Tensor:
    """The reference as `saturate` and `clean` want it."""
    if not (tolerance.saturate or tolerance.clean) or expected.dtype == torch.bool or expected.is_complex():
        return expected
    low, high = _range(tolerance, actual)
    values = expected.double() if expected.is_floating_point() or actual.is_floating_point else expected.long()
    if tolerance.clean and expected.is_floating_point():
        ends = (high, low) if tolerance.saturate or not actual.is_floating_point else (0, 0)
        values = values.nan_to_num(0, *ends)
        values = values.masked_fill(values.abs() < step(tolerance, actual, "clean"), 0)
    return values.clamp(low, high) if tolerance.saturate else values


def _range(tolerance: Tolerance, actual: torch.dtype) -> tuple[float, float]:
    dtype = tolerance.saturate if isinstance(tolerance.saturate, torch.dtype) else actual
    if dtype.is_floating_point:
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**63 - 1))
    if actual.is_floating_point and tolerance.scale is not None:
        return (low - tolerance.zero_point) * tolerance.scale, (high - tolerance.zero_point) * tolerance.scale
    return low, high


def _is_explicit(tolerance: Tolerance) -> bool:
    return any(value is not None for value in (tolerance.atol, tolerance.rtol, tolerance.qtol))
