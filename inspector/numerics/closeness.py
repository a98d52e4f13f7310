"""When two elements count as the same."""

from dataclasses import dataclass

import torch

from inspector.numerics.blocks import difference

# (rtol, atol) by element type: the defaults of torch.testing.assert_close. Other types must match exactly.
_DEFAULTS = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


@dataclass(frozen=True)
class Closeness:
    """An error may reach atol + rtol * |expected| or, with `either`, the larger of the two."""

    rtol: float
    atol: float
    either: bool = False
    equal_nan: bool = True

    @classmethod
    def default(cls, *dtypes: torch.dtype) -> "Closeness":
        """That of the least precise type."""
        return cls(*max(_DEFAULTS.get(dtype.to_real(), (0.0, 0.0)) for dtype in dtypes))

    def needed_atol(self, error: torch.Tensor, size: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """For each element, the atol under which it is a mismatch."""
        beyond = torch.sub(error, size, alpha=self.rtol, out=out)
        return torch.where(beyond > 0, error, 0) if self.either else beyond

    def needed_rtol(self, error: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
        return torch.where(error > self.atol, (error if self.either else error - self.atol) / size, 0)

    def nonfinite_mismatches(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        nonfinite = ~(actual.isfinite() & expected.isfinite())
        alike = (actual == expected) | (actual.isnan() & expected.isnan())
        return nonfinite & ~alike if self.equal_nan else nonfinite

    def mismatches(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Of whole tensors of real numbers."""
        a, e = actual.double(), expected.double()
        exact = not actual.is_floating_point() and not expected.is_floating_point()
        error = (difference(actual, expected) if exact else a - e).abs()
        return (self.needed_atol(error, e.abs()) > self.atol) | self.nonfinite_mismatches(a, e)
