"""Units of time. A dump does not record what its ticks are, so the user or a console log says."""

import math
from dataclasses import dataclass

from inspector.exceptions import InspectorError, option

CYCLES = "cycles"
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
UNITS = (*_NANOSECONDS, CYCLES)


def unit_named(name: str) -> str:
    unit = str(name).strip().casefold().replace("μ", "u")
    if unit not in UNITS:
        raise InspectorError(f"{name!r} is not a unit of time; choose from {', '.join(UNITS)}")
    return unit


@dataclass(frozen=True)
class Clock:
    tick_unit: str
    rate: float | None = None  # the host's cycles a second
    assumed: bool = False

    def __post_init__(self) -> None:
        if self.rate is not None and (isinstance(self.rate, str) or not 0 < self.rate < math.inf):
            raise InspectorError(f"{self.rate!r} is not a clock rate; give cycles a second, such as 400e6")

    def unit(self, asked: str | None) -> str:
        """The unit to report in."""
        unit = (
            unit_named(asked) if asked is not None else CYCLES if self.tick_unit == CYCLES and not self.rate else "ms"
        )
        if self.ticks_per(unit) is None:
            raise InspectorError(
                f"ticks of {self.tick_unit} cannot be reported in {unit}, since the clock rate is unknown; "
                f"give it with {option('clock_rate')}, and state that ticks are {self.tick_unit}"
            )
        return unit

    def ticks_per(self, unit: str, ticks: str | None = None) -> float | None:
        """How many of the dump's ticks, or of the `ticks` named, make one `unit`. None if they are no such thing."""
        ticks = ticks or self.tick_unit
        if ticks == unit:
            return 1.0
        lengths: dict[str, float] = dict(_NANOSECONDS)
        if self.rate and self.tick_unit in (ticks, unit, CYCLES):
            lengths[CYCLES] = 1e9 / self.rate
        return lengths[unit] / lengths[ticks] if unit in lengths and ticks in lengths else None

    def conversion(self, asked: str | None) -> tuple[str, float]:
        unit = self.unit(asked)
        return unit, self.ticks_per(unit) or math.nan
