"""Units of time. A dump does not record what its ticks are, so the user says."""

from inspector.exceptions import InspectorError

CYCLES = "cycles"
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
UNITS = (*_NANOSECONDS, CYCLES)


def unit_named(name: str) -> str:
    unit = str(name).strip().casefold().replace("μ", "u")
    if unit not in UNITS:
        raise InspectorError(f"{name!r} is not a unit of time; choose from {', '.join(UNITS)}")
    return unit


def conversion(tick_unit: str, unit: str | None) -> tuple[str, float]:
    """The unit to report in, and how many ticks make one of it."""
    unit = unit_named(unit) if unit is not None else CYCLES if tick_unit == CYCLES else "ms"
    if unit == tick_unit:
        return unit, 1.0
    if CYCLES in (unit, tick_unit):
        raise InspectorError(
            f"ticks of {tick_unit} cannot be reported in {unit}, since the clock rate is unknown; "
            "say what the dump counts in with tick_unit= or --tick-unit"
        )
    return unit, _NANOSECONDS[unit] / _NANOSECONDS[tick_unit]
