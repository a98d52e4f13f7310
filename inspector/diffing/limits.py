"""What the user allows a candidate."""

from dataclasses import dataclass

from inspector.exceptions import InspectorError

Share = float | str  # 0.05, or "5%"

MAX_SLOWDOWN = 0.1
# A bare number in this range may be meant as a percentage. A larger one is plainly meant to turn a check off.
_AMBIGUOUS = (1, 1000)


@dataclass(frozen=True)
class Limits:
    """None leaves the default. Make one with `stated`, which checks the values."""

    max_slowdown: float | None = None
    max_error: float | None = None
    max_fallbacks: int | None = None
    warmup: int = 0
    max_memory_growth: float | None = None

    @classmethod
    def stated(
        cls,
        max_slowdown: Share | None = None,
        max_error: Share | None = None,
        max_fallbacks: int | None = None,
        warmup: int = 0,
        max_memory_growth: Share | None = None,
    ) -> "Limits":
        for name, count in (("max_fallbacks", max_fallbacks), ("warmup", warmup)):
            if count is not None and (type(count) is not int or count < 0):
                raise InspectorError(f"{name} is {count!r}; give a whole number from 0 up")
        return cls(
            _share("max_slowdown", max_slowdown),
            _share("max_error", max_error),
            max_fallbacks,
            warmup or 0,
            _share("max_memory_growth", max_memory_growth),
        )

    @property
    def slowdown(self) -> float:
        return MAX_SLOWDOWN if self.max_slowdown is None else self.max_slowdown


def read_share(given: Share) -> float:
    """Reads 0.05 or "5%". Raises ValueError for anything else, and for a bare 5, which could mean 5% or 500%."""
    text = str(given).strip()
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        raise ValueError(f"{given!r} is not a number such as 0.05 or 5%") from None
    if not value >= 0:
        raise ValueError(f"{text} is not a number from 0 up")
    if text.endswith("%"):
        return value / 100
    if _AMBIGUOUS[0] <= value < _AMBIGUOUS[1]:
        raise ValueError(f'a bare {value:g} could mean {value:g}% or {value:.0%}; write "{value:g}%" or "{value:.0%}"')
    return value


def _share(name: str, given: Share | None) -> float | None:
    try:
        return None if given is None else read_share(given)
    except ValueError as error:
        raise InspectorError(f"in {name}, {error}") from None
